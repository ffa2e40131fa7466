//! Joins the log's description of a table to the schema's.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::super::binlog::TableMap;
use super::super::schema::{self, Coding, Column, Key, Role, same_name};
use super::super::value::{Cell, Stored, code};
use super::cascade::Cascade;
use crate::engine::source::START_AFRESH;
use crate::lcr::{Kind, Table};

/// How to read one table's rows.
pub struct Shape {
    pub table: Arc<Table>,
    pub is_taken: bool,
    /// One for each of the log's columns, and whether its values are sent.
    pub cells: Vec<(Cell, bool)>,
    /// The places of those whose default only MySQL can work out.
    pub unportable: Vec<usize>,
    pub cascades: Vec<Cascade>,
}

/// MariaDB adds a column of its own for each unique key on long values.
fn is_hidden(column: &Column) -> bool {
    column.name.starts_with("DB_ROW_HASH_")
}

/// The log knows MariaDB's own types only by what they are stored as.
fn agree(known: &Column, logged: &Column) -> bool {
    let is_stored_so = match &*known.base {
        "uuid" | "inet4" | "inet6" => logged.base == "binary",
        _ => known.kind() == logged.kind() || known.kind() == Kind::Json && logged.kind() == Kind::Text,
    };
    is_stored_so && same_name(&known.name, &logged.name)
}

/// What the table must be like, if `known` is not that.
pub fn correction(known: Option<&schema::Table>, map: &TableMap) -> Result<Option<schema::Table>> {
    ensure!(
        !known.is_some_and(|table| table.is_versioned),
        "it is system-versioned, and its history cannot be written to a target. Leave it out with TABLEEXCLUDE"
    );
    let Some(logged) = &map.columns else { return Ok(None) };
    let visible = || logged.iter().filter(|column| !is_hidden(column));
    if known.is_some_and(|known| {
        known.columns.len() == visible().count()
            && known.columns.iter().zip(visible()).all(|(a, b)| agree(a, b))
    }) {
        return Ok(None);
    }
    let mut table = known.cloned().unwrap_or_default();
    let column = |logged: &Column| {
        table.column(&logged.name).filter(|known| agree(known, logged)).unwrap_or(logged).clone()
    };
    let columns: Vec<Column> = visible().map(column).collect();
    let has = |name: &String| columns.iter().any(|column| column.name == *name);
    table
        .keys
        .retain(|key| key.role != Role::Check && !key.columns().is_empty() && key.columns().iter().all(has));
    if table.primary_key().is_none() && !map.key.is_empty() {
        let terms = map
            .key
            .iter()
            .filter_map(|place| logged.get(*place))
            .flat_map(|column| Key::on(Role::Primary, &column.name).terms);
        table.keys.push(Key {
            name: "PRIMARY".into(),
            role: Role::Primary,
            terms: terms.collect(),
            ..Key::default()
        });
    }
    Ok(Some(schema::Table { columns, ..table }))
}

/// For a log with no more than the types, the schema must say the rest.
fn assumed(known: Option<&Column>, stored: Stored) -> Result<Column> {
    let hidden = Column { name: "DB_ROW_HASH_".into(), base: "bigint".into(), ..Column::default() };
    let mut known = known.unwrap_or(&hidden).clone();
    if known.base == "json" && stored.code != code::JSON {
        (known.base, known.coding.charset) = ("longtext".into(), Some("utf8mb4".into()));
    }
    let coding = known.coding.clone().or(&Coding { charset: Some("binary".into()), collation: None });
    let logged = stored.describe(Column { coding, arguments: Vec::new(), ..known.clone() })?;
    Some(known).filter(|known| agree(known, &logged)).with_context(|| {
        format!("the log does not name its columns, and they are not as they were. {START_AFRESH}")
    })
}

impl Shape {
    pub fn new(
        known: &schema::Table,
        map: &TableMap,
        table: Arc<Table>,
        is_taken: bool,
        cascades: Vec<Cascade>,
    ) -> Result<Self> {
        ensure!(
            known.columns.len() <= map.types.len(),
            "the log does not name its columns, and has fewer than there were. {START_AFRESH}"
        );
        let cell = |(place, stored): (usize, &Stored)| {
            let known = known.columns.get(place);
            let column = match (&map.columns, known) {
                (None, _) => assumed(known, *stored)?,
                (Some(_), Some(known))
                    if matches!(known.kind(), Kind::Uuid | Kind::Other) || stored.is_old_time() =>
                {
                    known.clone()
                }
                (Some(logged), _) => logged[place].clone(),
            };
            Ok((Cell::new(*stored, &column)?, known.is_some_and(Column::is_sent)))
        };
        let is_unportable =
            |(_, column): &(usize, &Column)| column.is_sent() && !column.has_portable_default();
        let unportable =
            known.columns.iter().enumerate().filter(is_unportable).map(|(place, _)| place).collect();
        Ok(Self {
            table,
            unportable,
            is_taken,
            cells: map.types.iter().enumerate().map(cell).collect::<Result<_>>()?,
            cascades,
        })
    }
}
