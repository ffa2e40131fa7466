//! What an engine offers for a load: the rows of its tables as of one position in its stream.

use std::sync::Arc;

use anyhow::Result;

use crate::lcr::{Position, Row, Table, TableName};

/// A share of one table's rows, for one reader.
pub struct Part {
    pub table: Arc<Table>,
    pub estimated_rows: u64,
    /// The engine's own description of the share.
    pub(super) locator: Vec<String>,
}

pub trait SnapshotReader: Send {
    /// Parts that together hold each row once. Fails if they cannot be read, or if the capture does
    /// not take the table, for then the changes after the snapshot would never follow.
    fn parts(&mut self, table: &TableName) -> Result<Vec<Part>>;
    /// Fails if the part no longer reads as it was at the snapshot.
    fn read(&mut self, part: &Part, sink: &mut dyn FnMut(Row<'_>) -> Result<()>) -> Result<()>;
}

pub struct Snapshot {
    /// The snapshot shows exactly the changes up to this position.
    pub position: Position,
    /// At least one, and all see the same rows.
    pub readers: Vec<Box<dyn SnapshotReader>>,
}

pub(super) fn not_captured(table: &TableName) -> anyhow::Error {
    anyhow::anyhow!(
        "{table} is not captured yet, so its later changes would be lost. START the extract, then LOAD again"
    )
}
