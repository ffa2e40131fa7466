//! The careful path: one change at a time, so that a failure can be laid at one change's door.

use anyhow::Result;

use super::batch::{self, Entry};
use super::conflict;
use crate::engine::{Action, Fault, FaultKind, Images, Step, Target};
use crate::lcr::{Op, Row};

/// Applies truncations itself, and each row change through `apply_row`.
pub fn apply(
    target: &mut dyn Target,
    entries: &[Entry<'_>],
    mut apply_row: impl FnMut(&mut dyn Target, &Entry<'_>) -> Result<()>,
) -> Result<()> {
    for run in batch::runs(entries) {
        match run[0].op {
            Op::Truncate => {
                batch::truncate(target, run).map_err(|error| conflict::explain(target, &run[0], error))?
            }
            _ => run.iter().try_for_each(|entry| apply_row(target, entry))?,
        }
    }
    Ok(())
}

pub fn apply_row(target: &mut dyn Target, entry: &Entry<'_>) -> Result<()> {
    let table = &entry.route.table;
    let outcome = match entry.action().map_or(Ok(()), |action| execute(target, entry, action, entry.rows)) {
        // Removing the row would set off the table's triggers and cascades.
        Err(error)
            if Fault::kind_of(&error) == Some(FaultKind::NoMatch)
                && entry.op == Op::Update
                && !table.fixed_columns.is_empty()
                && !table.is_watched =>
        {
            reinsert(target, entry, error)
        }
        outcome => outcome,
    };
    outcome.map_err(|error| conflict::explain(target, entry, error))
}

pub fn execute(target: &mut dyn Target, entry: &Entry<'_>, action: Action, rows: Images<'_>) -> Result<()> {
    target.execute(&Step { table: &entry.route.table, action, rows: &[rows], is_set: false })?;
    target.settle()
}

/// The only way to change a column that an update cannot set. The row comes back with every value
/// that it had, so that large values which were not logged, and the target's own columns, stay.
fn reinsert(target: &mut dyn Target, entry: &Entry<'_>, no_match: anyhow::Error) -> Result<()> {
    let table = &entry.route.table;
    let taken = target.take(table, entry.rows.old)?.ok_or(no_match)?;
    let mut row = Vec::new();
    entry.rows.new.overlay(Row::new(&taken), table.columns.len(), &mut row);
    execute(target, entry, Action::Insert, Images { old: Row::default(), new: Row::new(&row) })
}
