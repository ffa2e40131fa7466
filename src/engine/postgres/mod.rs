//! PostgreSQL 14 and later: capture through pgoutput, and set-based apply.
//!
//! One thin connection of ours serves both, because the general client crates can neither
//! replicate nor pipeline COPY.

mod apply;
mod backup;
mod binary;
mod calls;
mod capture;
mod catalog;
mod catchup;
mod checkpoint;
mod config;
mod connection;
mod copy;
mod declared;
mod decoder;
mod deferred;
mod describe;
mod examiner;
mod hold;
mod inspector;
mod login;
mod pgoutput;
mod publication;
mod readiness;
mod relations;
mod resume;
mod schema;
mod slot;
mod slot_copy;
mod snapshot;
mod sorter;
mod stamps;
mod standby;
mod statements;
mod streamed;
mod timeline;
mod unstreamed;
mod watch;
mod whole_tables;
mod xacts;

use std::fmt;

use anyhow::{Context, Result};

use super::{Capture, CaptureSpec, Catalog, Database, Engine, Examiner, Snapshot, Target, quote};
use crate::home::registry::Registration;
use crate::lcr::{Kind, Position, TableName};

const NAME: &str = "postgres";

pub struct Postgres;

impl Engine for Postgres {
    fn scheme(&self) -> &'static str {
        NAME
    }

    fn catalog(&self, database: &Database) -> Result<Box<dyn Catalog>> {
        Ok(Box::new(catalog::Session::open(database)?))
    }

    fn capture(&self, database: &Database, spec: &CaptureSpec<'_>) -> Result<Box<dyn Capture>> {
        Ok(Box::new(capture::Stream::open(database, spec)?))
    }

    fn end_of_backup(
        &self,
        source: &Database,
        copy: &Database,
        capture: &Registration,
    ) -> Result<Option<Position>> {
        backup::end_of_backup(source, copy, capture)
    }

    fn snapshot(
        &self,
        database: &Database,
        capture: Option<&Registration>,
        readers: usize,
    ) -> Result<Snapshot> {
        snapshot::take(database, capture, readers)
    }

    fn examiner(&self, database: &Database) -> Result<Box<dyn Examiner>> {
        Ok(Box::new(examiner::PgExaminer::open(database)?))
    }

    fn target(&self, database: &Database, fire_triggers: bool) -> Result<Box<dyn Target>> {
        Ok(Box::new(apply::Applier::open(database, fire_triggers)?))
    }
}

const INSUFFICIENT_PRIVILEGE: &str = "42501";
/// The condition on `pg_namespace n` that leaves the system's schemas and ours out.
const USER_SCHEMA: &str = "n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'redotrail')";

/// A place in the source's write-ahead log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Lsn(u64);

impl Lsn {
    fn parse(text: &str) -> Result<Self> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let parsed = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        parsed.map(Self).with_context(|| format!("the server sent {text:?} for a log position"))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

fn qualified(name: &TableName) -> String {
    format!("{}.{}", quote(&name.schema), quote(&name.table))
}

/// The logical type of the type that `pg_catalog` has under `name`.
fn kind_of(name: &str) -> Kind {
    match name {
        "bool" => Kind::Boolean,
        "int2" | "int4" | "int8" | "oid" => Kind::Integer,
        "float4" | "float8" => Kind::Float,
        "numeric" => Kind::Decimal,
        "text" | "varchar" | "bpchar" | "name" => Kind::Text,
        "bytea" => Kind::HexBinary,
        "date" => Kind::Date,
        "time" => Kind::Time,
        "timestamp" => Kind::Timestamp,
        "timestamptz" => Kind::TimestampTz,
        "json" | "jsonb" => Kind::Json,
        "uuid" => Kind::Uuid,
        _ => Kind::Other,
    }
}

#[cfg(any(test, feature = "fuzz"))]
pub fn fuzz(bytes: &[u8]) {
    let Some((tag, body)) = bytes.split_first() else { return };
    pgoutput::pack_row_literal(body, usize::from(*tag), &mut Vec::new());
    if let Ok(pgoutput::Message::Row { new: Some(row), .. }) = pgoutput::decode(*tag, pgoutput::Fields(body))
    {
        assert!(row.values().count() == row.columns);
    }
}
