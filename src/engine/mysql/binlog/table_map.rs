//! The description of a table that the log gives before its rows.

use anyhow::{Context, Result};

use super::super::fields::{Fields, is_set, text};
use super::super::schema::Column;
use super::super::value::{Charset, Stored, code};
use crate::lcr::TableName;

const SIGNS: u8 = 1;
const USUAL_CHARSET: u8 = 2;
const EACH_CHARSET: u8 = 3;
const NAMES: u8 = 4;
const SET_LABELS: u8 = 5;
const ENUM_LABELS: u8 = 6;
const KEY: u8 = 8;
const KEY_WITH_PREFIXES: u8 = 9;
const USUAL_LABEL_CHARSET: u8 = 10;
const EACH_LABEL_CHARSET: u8 = 11;

pub struct TableMap {
    pub name: TableName,
    pub types: Vec<Stored>,
    /// `None` unless the server logs all its metadata.
    pub columns: Option<Vec<Column>>,
    pub key: Vec<usize>,
}

impl TableMap {
    /// The number by which rows refer to it, and the bytes that hold its name.
    #[inline]
    pub fn head(body: &[u8]) -> Result<(u64, &[u8])> {
        let mut fields = Fields(body);
        let (number, _flags, rest) = (fields.number(6)?, fields.bytes(2)?, fields.0);
        (0..2).try_for_each(|_| fields.counted(1).and_then(|_| fields.byte()).map(drop))?;
        Ok((number, &rest[..rest.len() - fields.0.len()]))
    }

    pub fn name(bytes: &[u8]) -> Result<TableName> {
        let mut fields = Fields(bytes);
        let (schema, _, table) = (fields.counted(1)?, fields.byte()?, fields.counted(1)?);
        Ok(TableName::new(text(schema), text(table)))
    }

    pub fn read(body: &[u8], is_mariadb: bool) -> Result<Self> {
        let name = Self::head(body)?.1;
        let mut fields = Fields(&body[8 + name.len()..]);
        let (codes, mut metadata) = (fields.packed_bytes()?, Fields(fields.packed_bytes()?));
        let types = codes.iter().map(|code| Stored::read(*code, &mut metadata)).collect::<Result<_>>()?;
        let mut map = Self { name: Self::name(name)?, types, columns: None, key: Vec::new() };
        let (nullable, mut extras) = (fields.bytes(codes.len().div_ceil(8))?, [None; 12]);
        while !fields.0.is_empty() {
            let (code, value) = (fields.byte()?, fields.packed_bytes()?);
            extras.get_mut(usize::from(code)).into_iter().for_each(|extra| *extra = Some(value));
        }
        if extras[usize::from(NAMES)].is_some() {
            map.describe(|code| Fields(extras[usize::from(code)].unwrap_or_default()), nullable, is_mariadb)?;
        }
        Ok(map)
    }

    /// Each list has an entry for every column of the types that it is about.
    fn describe<'a>(
        &mut self,
        extra: impl Fn(u8) -> Fields<'a>,
        nullable: &[u8],
        is_mariadb: bool,
    ) -> Result<()> {
        use code::*;
        let (mut names, mut columns) = (extra(NAMES), Vec::new());
        for place in 0..self.types.len() {
            columns.push(Column {
                name: text(names.packed_bytes()?),
                not_null: !is_set(nullable, place),
                ..Column::default()
            });
        }
        let those = |codes: &[u8]| {
            (0..self.types.len()).filter(|place| codes.contains(&self.types[*place].code)).collect::<Vec<_>>()
        };
        for (number, place) in
            those(&[TINY, SHORT, MEDIUM, LONG, BIG, FLOAT, DOUBLE, DECIMAL, YEAR]).into_iter().enumerate()
        {
            columns[place].is_unsigned = is_set(extra(SIGNS).0, number ^ 7);
        }
        let strings = those(&[
            CHAR,
            VARCHAR,
            BLOB,
            COMPRESSED_BLOB,
            COMPRESSED_VARCHAR,
            if is_mariadb { GEOMETRY } else { VECTOR },
        ]);
        for (places, usual, each) in [
            (strings, USUAL_CHARSET, EACH_CHARSET),
            (those(&[ENUM, SET]), USUAL_LABEL_CHARSET, EACH_LABEL_CHARSET),
        ] {
            for (place, collation) in places.iter().zip(collations(places.len(), extra(usual), extra(each))?)
            {
                columns[*place].coding.charset = Some(Charset::name_of(collation, is_mariadb)?);
            }
        }
        for (code, mut lists) in [(ENUM, extra(ENUM_LABELS)), (SET, extra(SET_LABELS))] {
            for place in those(&[code]) {
                let charset = columns[place].charset()?;
                columns[place].arguments = (0..lists.packed()?)
                    .map(|_| Ok(charset.decode(lists.packed_bytes()?)))
                    .collect::<Result<_>>()?;
            }
        }
        for (mut list, has_prefixes) in [(extra(KEY), false), (extra(KEY_WITH_PREFIXES), true)] {
            while !list.0.is_empty() {
                self.key.push(list.packed()? as usize);
                has_prefixes.then(|| list.packed()).transpose()?;
            }
        }
        self.columns = Some(
            self.types
                .iter()
                .zip(columns)
                .map(|(stored, column)| stored.describe(column))
                .collect::<Result<_>>()?,
        );
        Ok(())
    }
}

/// The log has either one for each column, or the usual one and the exceptions.
fn collations(count: usize, mut usual: Fields<'_>, mut each: Fields<'_>) -> Result<Vec<u64>> {
    if usual.0.is_empty() {
        return (0..count).map(|_| each.packed()).collect();
    }
    let mut all = vec![usual.packed()?; count];
    while !usual.0.is_empty() {
        let (place, collation) = (usual.packed()?, usual.packed()?);
        *all.get_mut(place as usize).context("a table's description is malformed")? = collation;
    }
    Ok(all)
}
