//! Table definitions, as they were when a change was made.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, table: impl Into<String>) -> Self {
        Self { schema: schema.into(), table: table.into() }
    }
}

/// Prints the name as a command or parameter file would spell it.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |part: &str| match part.chars().all(|c| c.is_alphanumeric() || c == '_') {
            true => part.to_owned(),
            false => format!("\"{}\"", part.replace('"', "\"\"")),
        };
        f.pad(&format!("{}.{}", spell(&self.schema), spell(&self.table)))
    }
}

/// A column's logical type, which says how to read its values.
///
/// All but `Dynamic` are UTF-8 text as PostgreSQL prints it with ISO dates in UTC, so every value
/// of a source fits, however far outside a host type's range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// `t` or `f`.
    Boolean,
    Integer,
    Float,
    Decimal,
    Text,
    /// `\x` and then two hexadecimal digits for each byte.
    HexBinary,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Json,
    Uuid,
    /// The text of a type that only its own engine understands.
    Other,
    /// See [`Dynamic`](super::dynamic::Dynamic).
    Dynamic,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// The source's own name for the type.
    pub type_name: String,
    /// Computed by the source from other columns.
    pub generated: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    /// For a partition, the name of the table at the root.
    pub name: TableName,
    /// The partition that holds the rows, if the table is partitioned.
    pub partition: Option<TableName>,
    pub columns: Vec<Column>,
    /// The primary key as indexes into `columns`; empty if there is none.
    pub key: Vec<usize>,
}

/// A definition with an identity, so that what is worked out from it can be looked up cheaply.
#[derive(Debug)]
pub struct Table {
    id: u64,
    definition: Definition,
}

impl Table {
    pub fn new(definition: Definition) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), definition })
    }

    /// Unique within this process.
    pub fn id(&self) -> u64 {
        self.id
    }
}

impl Deref for Table {
    type Target = Definition;

    fn deref(&self) -> &Definition {
        &self.definition
    }
}
