//! Decodes the replication stream: pgoutput's protocol 2, with values as text.

use anyhow::{Result, anyhow, bail};

use super::Lsn;
use crate::lcr::{Time, Value};

/// From 1970, where our times begin, to 2000, where PostgreSQL's do.
pub const EPOCH_US: i64 = 946_684_800_000_000;

/// Apart, so that the reading of a field stays small enough to be inlined.
#[cold]
fn short() -> anyhow::Error {
    anyhow!("a message from the server is cut short")
}

/// What the plugin is told, for the capture `id`. With `streams`, it sends large transactions while they are in progress.
pub fn options(id: &str, streams: bool) -> [(&'static str, String); 4] {
    let publication = format!("\"{id}\"");
    [
        ("proto_version", "2".into()),
        ("streaming", streams.to_string()),
        ("publication_names", publication),
        ("messages", "true".into()),
    ]
}

/// The unread part of a message.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or_else(short)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn lsn(&mut self) -> Result<Lsn> {
        self.array().map(u64::from_be_bytes).map(Lsn)
    }

    pub fn time(&mut self) -> Result<Time> {
        Ok(Time(i64::from_be_bytes(self.array()?).saturating_add(EPOCH_US)))
    }

    pub fn string(&mut self) -> Result<&'a str> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0).map_err(|_| short())?.to_str()?;
        self.0 = &self.0[text.len() + 1..];
        Ok(text)
    }

    #[inline]
    pub fn nullable_bytes(&mut self) -> Result<Option<&'a [u8]>> {
        match self.u32()? {
            u32::MAX => Ok(None),
            length => self.0.split_off(..length as usize).ok_or_else(short).map(Some),
        }
    }

    /// After `None`, nothing has been read.
    #[inline(always)]
    fn value(&mut self) -> Option<Value<'a>> {
        let value;
        (value, self.0) = match *self.0 {
            [b't', a, b, c, d, ref rest @ ..] => {
                let (bytes, rest) = rest.split_at_checked(u32::from_be_bytes([a, b, c, d]) as usize)?;
                (Value::Bytes(bytes), rest)
            }
            [b'n', ref rest @ ..] => (Value::Null, rest),
            [b'u', ref rest @ ..] => (Value::Absent, rest),
            _ => return None,
        };
        Some(value)
    }

    fn tuple(&mut self) -> Result<Tuple<'a>> {
        let mut tuple = Tuple { columns: self.u16()?.into(), is_whole: true, values: *self };
        let mut rest = *self;
        for _ in 0..tuple.columns {
            match (rest.value(), rest.0.first()) {
                (Some(value), _) => tuple.is_whole &= value.is_present(),
                (None, None | Some(b't')) => return Err(short()),
                (None, Some(form)) => {
                    bail!("the server sent a value in the unknown form {:?}", *form as char)
                }
            }
        }
        *self = rest;
        Ok(tuple)
    }
}

/// A row whose values were checked when it was decoded.
#[derive(Clone, Copy)]
pub struct Tuple<'a> {
    pub columns: usize,
    /// No value is absent.
    pub is_whole: bool,
    values: Fields<'a>,
}

impl<'a> Tuple<'a> {
    pub fn values(mut self) -> impl Iterator<Item = Value<'a>> {
        (0..self.columns).map(
            #[inline(always)]
            move |_| self.values.value().unwrap_or(Value::Absent),
        )
    }

    pub fn append_to(mut self, row: &mut Vec<u8>) {
        for _ in 0..self.columns {
            self.values.value().unwrap_or(Value::Absent).append_to(row);
        }
    }
}

#[derive(Clone, Copy)]
pub enum Old<'a> {
    /// An insert, or an update that left the replica identity as it was.
    Unsent,
    /// Only the columns of the replica identity are real; the others read as NULL.
    Key(Tuple<'a>),
    Full(Tuple<'a>),
}

pub struct RelationColumn<'a> {
    pub name: &'a str,
    pub is_identity: bool,
    pub type_oid: u32,
    pub modifier: i32,
}

pub enum Message<'a> {
    Begin {
        commit: Lsn,
        time: Time,
        xid: u32,
    },
    Commit {
        end: Lsn,
    },
    Relation {
        oid: u32,
        schema: &'a str,
        name: &'a str,
        columns: Vec<RelationColumn<'a>>,
    },
    /// For a domain, the name is that of its base type. `pg_catalog` has the empty name.
    Type {
        oid: u32,
        schema: &'a str,
        name: &'a str,
    },
    /// An insert if there is no `old`, a delete if there is no `new`.
    Row {
        relation: u32,
        old: Option<Old<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate {
        relations: Vec<u32>,
    },
    Logical {
        prefix: &'a str,
        content: &'a [u8],
    },
    /// Up to `StreamStop`, the messages are of this transaction in progress.
    StreamStart {
        xid: u32,
        is_first: bool,
    },
    StreamStop,
    StreamCommit {
        xid: u32,
        commit: Lsn,
        end: Lsn,
        time: Time,
    },
    /// Of the whole transaction if both are the same. Some servers send it unasked.
    StreamAbort {
        xid: u32,
        subxid: u32,
    },
    Origin,
}

/// Inside a streamed block, the caller has taken the transaction's id from before `fields`.
#[inline]
pub fn decode(tag: u8, mut fields: Fields<'_>) -> Result<Message<'_>> {
    Ok(match tag {
        b'B' => Message::Begin { commit: fields.lsn()?, time: fields.time()?, xid: fields.u32()? },
        b'C' => {
            let (_flags, _commit) = (fields.u8()?, fields.lsn()?);
            Message::Commit { end: fields.lsn()? }
        }
        b'I' | b'U' | b'D' => {
            let relation = fields.u32()?;
            let (mut old, mut new) = ((tag != b'I').then_some(Old::Unsent), None);
            while !fields.0.is_empty() {
                match fields.u8()? {
                    b'K' => old = Some(Old::Key(fields.tuple()?)),
                    b'O' => old = Some(Old::Full(fields.tuple()?)),
                    b'N' => new = Some(fields.tuple()?),
                    other => bail!("the server sent a row of the unknown kind {:?}", other as char),
                }
            }
            if new.is_none() != (tag == b'D') {
                return Err(short());
            }
            Message::Row { relation, old, new }
        }
        b'R' => {
            let (oid, schema, name, _identity) =
                (fields.u32()?, fields.string()?, fields.string()?, fields.u8()?);
            let columns = (0..fields.u16()?).map(|_| {
                let (flags, name, type_oid, modifier) =
                    (fields.u8()?, fields.string()?, fields.u32()?, fields.u32()?);
                Ok(RelationColumn { name, is_identity: flags & 1 != 0, type_oid, modifier: modifier as i32 })
            });
            Message::Relation { oid, schema, name, columns: columns.collect::<Result<_>>()? }
        }
        b'Y' => Message::Type { oid: fields.u32()?, schema: fields.string()?, name: fields.string()? },
        b'T' => {
            let (count, _options) = (fields.u32()?, fields.u8()?);
            Message::Truncate { relations: (0..count).map(|_| fields.u32()).collect::<Result<_>>()? }
        }
        b'M' => {
            let (_flags, _lsn) = (fields.u8()?, fields.lsn()?);
            Message::Logical {
                prefix: fields.string()?,
                content: fields.nullable_bytes()?.unwrap_or_default(),
            }
        }
        b'S' => Message::StreamStart { xid: fields.u32()?, is_first: fields.u8()? != 0 },
        b'E' => Message::StreamStop,
        b'c' => {
            let (xid, _flags) = (fields.u32()?, fields.u8()?);
            Message::StreamCommit { xid, commit: fields.lsn()?, end: fields.lsn()?, time: fields.time()? }
        }
        b'A' => Message::StreamAbort { xid: fields.u32()?, subxid: fields.u32()? },
        b'O' => Message::Origin,
        other => bail!(
            "the server sent the unknown replication message {:?}; a newer redotrail may know it",
            other as char
        ),
    })
}

/// Packs the first `columns` fields of a row literal such as `(1,"a ""b""",)` onto `row`.
pub fn pack_row_literal(literal: &[u8], columns: usize, row: &mut Vec<u8>) {
    let mut bytes = literal.iter().copied().skip(1).peekable();
    let mut field = Vec::new();
    for _ in 0..columns {
        let (mut is_null, mut in_quotes) = (true, false);
        field.clear();
        while let Some(byte) = bytes.next() {
            match byte {
                b',' | b')' if !in_quotes => break,
                b'\\' => field.extend(bytes.next()),
                b'"' if in_quotes && bytes.next_if_eq(&b'"').is_some() => field.push(b'"'),
                b'"' => in_quotes = !in_quotes,
                byte => field.push(byte),
            }
            is_null = false;
        }
        if is_null { Value::Null } else { Value::Bytes(&field) }.append_to(row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lcr::Row;

    #[test]
    fn row_literals_tell_null_from_empty() {
        let mut row = Vec::new();
        pack_row_literal(br#"(1,,"","a,""b""\\)",)"#, 5, &mut row);
        let expected =
            [Value::Bytes(b"1"), Value::Null, Value::Bytes(b""), Value::Bytes(br#"a,"b"\)"#), Value::Null];
        assert_eq!(Row::new(&row).values(5).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn an_unknown_message_is_an_error() {
        assert!(decode(b'Q', Fields(b"")).is_err());
    }

    #[test]
    fn a_cut_message_is_an_error() {
        let update = b"\0\0\0\x01O\0\x02t\0\0\0\x01anN\0\x02t\0\0\0\x01bu";
        assert!(decode(b'U', Fields(update)).is_ok());
        assert!((0..update.len()).all(|length| decode(b'U', Fields(&update[..length])).is_err()));
    }
}
