//! Reads tables as of a position in the change table: both in one read transaction.

use anyhow::{Result, ensure};

use super::capture::{Anchor, check_registered};
use super::file::{File, OrFault, append_value, rows};
use super::schema::Layout;
use super::watch::{self, Names};
use crate::engine::snapshot::not_captured;
use crate::engine::{Database, Part, Snapshot, SnapshotReader, joined, quote};
use crate::home::registry::Registration;
use crate::lcr::{Row, Table, TableName};

/// A snapshot cannot be shared between connections, so there is one reader.
pub fn take(database: &Database, capture: &Registration) -> Result<Snapshot> {
    let file = File::open(database)?;
    file.connection.execute_batch("BEGIN").or_fault()?;
    check_registered(&file.connection, &capture.id)?;
    let position = Anchor::newest(&file.connection)?.0.mark(capture.start.position.epoch).position;
    let mut captured: Names = watch::readers(&file.connection)?
        .into_iter()
        .filter(|reader| reader.id == capture.id)
        .flat_map(|reader| reader.wanted)
        .collect();
    let watched = watch::watched(&file.connection)?;
    captured.retain(|name| watched.iter().any(|watched| watched.name == *name && watched.has_triggers()));
    Ok(Snapshot { position, readers: vec![Box::new(Reader { file, captured })] })
}

struct Reader {
    file: File,
    captured: Names,
}

impl SnapshotReader for Reader {
    fn parts(&mut self, name: &TableName) -> Result<Vec<Part>> {
        ensure!(self.captured.contains(&name.table), not_captured(name));
        let connection = &self.file.connection;
        let counted = rows(connection, &format!("SELECT count(*) FROM {}", quote(&name.table)), [], |row| {
            row.get::<_, i64>(0)
        })?;
        let table = Table::new(Layout::read(connection, &name.table)?.definition());
        Ok(vec![Part { table, estimated_rows: counted.iter().sum::<i64>() as u64, locator: Vec::new() }])
    }

    fn read(&mut self, part: &Part, sink: &mut dyn FnMut(Row<'_>) -> Result<()>) -> Result<()> {
        let columns = &part.table.columns;
        let sql = format!(
            "SELECT {} FROM {}",
            joined(columns, ", ", |column| quote(&column.name)),
            quote(&part.table.name.table)
        );
        let mut query = self.file.connection.prepare(&sql).or_fault()?;
        let (mut found, mut packed) = (query.query([]).or_fault()?, Vec::new());
        while let Some(row) = found.next().or_fault()? {
            packed.clear();
            for column in 0..columns.len() {
                append_value(row.get_ref(column)?, &mut packed);
            }
            sink(Row::new(&packed))?;
        }
        Ok(())
    }
}
