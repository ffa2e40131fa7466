//! Copies the rows that a source already has, under live writes, through the replicat's mapping.
//!
//! The unit is the target table. Each is recorded in the target as unfinished as it is emptied,
//! and with its snapshot's position once all its rows are committed. The replicat does not run
//! while a table is unfinished, and afterwards applies to each only what its snapshot did not see.
//! So a load that is cut short leaves finished tables good, and the others are done again.

mod plan;
mod worker;

use std::sync::Mutex;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use crate::engine::{Database, LoadKey, Note};
use crate::home::registry::Registration;
use crate::lcr::{Position, TableName};
use crate::params::Rule;
use crate::rules::{Pattern, Selection};
use plan::Plan;
use worker::{Queue, Worker};

pub struct Order<'a> {
    pub source: &'a Database,
    pub capture: &'a Registration,
    /// The source tables that reach the replicat's trail, each with the extract's rule for it.
    pub captured: Vec<(TableName, &'a Rule)>,
    pub target: &'a Database,
    pub maps: &'a Selection,
    pub key: LoadKey<'a>,
    /// Only the target tables that these source tables feed.
    pub only: Option<Pattern>,
    pub replace: bool,
    pub parallel: usize,
}

#[derive(Default)]
pub struct Outcome {
    /// `None` if there was nothing to load.
    pub position: Option<Position>,
    /// Each target table and its number of rows.
    pub loaded: Vec<(TableName, u64)>,
    pub notices: Vec<String>,
}

/// The replicat must not run meanwhile.
pub fn run(order: &Order<'_>) -> Result<Outcome> {
    let mut target = order.target.target(false)?;
    let Plan { units, abandoned, notices } = plan::plan(order, &mut *target)?;
    if !abandoned.is_empty() {
        target.commit(
            Note::Load { key: order.key, tables: &abandoned, position: Some(Position::default()) },
            true,
        )?;
    }
    if units.is_empty() {
        return Ok(Outcome { notices, ..Outcome::default() });
    }
    let mut snapshot = order.source.snapshot(order.capture, order.parallel.min(target.most_writers()))?;
    // Whatever can be found wrong is found before the target is touched.
    let queue = Queue::new(&units, &mut *snapshot.readers[0])?;
    let filled: Vec<_> = units.iter().filter(|unit| unit.has_rows).map(|unit| (&*unit.table, None)).collect();
    if !filled.is_empty() {
        target.truncate(&filled)?;
    }
    let names = || units.iter().map(|unit| unit.table.name.clone());
    let tables: Vec<String> = names().map(|name| name.to_string()).collect();
    target.commit(Note::Load { key: order.key, tables: &tables, position: None }, true)?;
    drop(target);

    let style = ProgressStyle::with_template(
        "{bar:30} {human_pos} of about {human_len} rows, {per_sec}, {eta} left  {wide_msg}",
    )?;
    let (bar, position) = (ProgressBar::new(queue.estimated_rows()).with_style(style), snapshot.position);
    let queue = Mutex::new(queue);
    let worker = Worker { order, units: &units, queue: &queue, bar: &bar, position };
    let worked = std::thread::scope(|scope| {
        let threads: Vec<_> =
            snapshot.readers.into_iter().map(|reader| scope.spawn(|| worker.run(reader))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .fold(Ok(()), Result::and)
    });
    bar.finish_and_clear();
    worked?;
    let loaded = names().zip(worker.queue().rows.iter().copied()).collect();
    Ok(Outcome { position: Some(position), loaded, notices })
}
