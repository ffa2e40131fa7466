//! Moves parts of tables from a snapshot to the target, on several threads.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;

use super::Order;
use super::plan::Unit;
use crate::engine::{Action, Images, Note, Part, SnapshotReader, Step, Target, TargetTable};
use crate::lcr::{Position, Row, Value};
use crate::rules::{Mapping, TargetName, show};

const CHUNK_BYTES: usize = 1 << 20;

struct Task {
    unit: usize,
    /// Which of the unit's feeds the part is of.
    feed: usize,
    /// `None` for a table with no part at all, which must be finished all the same.
    part: Option<Part>,
}

pub struct Queue {
    /// In order of table, so that tables are finished early and a second attempt has less to do.
    waiting: VecDeque<Task>,
    /// For each unit: its tasks that are not committed yet, and the rows of those that are.
    unfinished: Vec<usize>,
    pub rows: Vec<u64>,
}

impl Queue {
    pub fn new(units: &[Unit<'_>], reader: &mut dyn SnapshotReader) -> Result<Self> {
        let mut queue = Self { waiting: VecDeque::new(), unfinished: Vec::new(), rows: vec![0; units.len()] };
        for (unit, Unit { table, feeds, .. }) in units.iter().enumerate() {
            let before = queue.waiting.len();
            for (feed, (source, rule)) in feeds.iter().enumerate() {
                let parts = reader.parts(source)?;
                parts
                    .first()
                    .map(|part| Mapping::new(&part.table, &table.name, &table.columns, rule))
                    .transpose()?;
                queue.waiting.extend(parts.into_iter().map(|part| Task { unit, feed, part: Some(part) }));
            }
            if queue.waiting.len() == before {
                queue.waiting.push_back(Task { unit, feed: 0, part: None });
            }
            queue.unfinished.push(queue.waiting.len() - before);
        }
        Ok(queue)
    }

    pub fn estimated_rows(&self) -> u64 {
        self.waiting.iter().filter_map(|task| task.part.as_ref()).map(|part| part.estimated_rows).sum()
    }
}

pub struct Worker<'a> {
    pub order: &'a Order<'a>,
    pub units: &'a [Unit<'a>],
    pub queue: &'a Mutex<Queue>,
    pub bar: &'a ProgressBar,
    pub position: Position,
}

impl Worker<'_> {
    pub fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After a failure, the other workers take no new part either.
    pub fn run(&self, mut reader: Box<dyn SnapshotReader>) -> Result<()> {
        let mut work = || {
            let mut target = self.order.target.target(false)?;
            std::iter::from_fn(|| self.queue().waiting.pop_front()).try_for_each(|task| {
                let name = &self.units[task.unit].table.name;
                self.bar.set_message(crate::home::text::one_line(&name.to_string()));
                self.carry_out(&task, &mut *reader, &mut *target)
                    .with_context(|| format!("{name} is not loaded"))
            })
        };
        work().inspect_err(|_| self.queue().waiting.clear())
    }

    fn carry_out(&self, task: &Task, reader: &mut dyn SnapshotReader, target: &mut dyn Target) -> Result<()> {
        let (source, rule) = self.units[task.unit].feeds[task.feed];
        let table = target.table(&TargetName::of(rule, source))?;
        let mut rows = 0;
        if let Some(part) = &task.part {
            rows = self.copy(
                part,
                &Mapping::new(&part.table, &table.name, &table.columns, rule)?,
                reader,
                &table,
                target,
            )?;
            target.commit(Note::Nothing, false)?;
        }
        let mut queue = self.queue();
        queue.rows[task.unit] += rows;
        queue.unfinished[task.unit] -= 1;
        if queue.unfinished[task.unit] > 0 {
            return Ok(());
        }
        drop(queue);
        target.analyze(&table)?;
        // A durable commit also makes durable the commits of the other workers before it.
        target
            .commit(
                Note::Load {
                    key: self.order.key,
                    tables: &[table.name.to_string()],
                    position: Some(self.position),
                },
                true,
            )
            .map(drop)
    }

    fn copy(
        &self,
        part: &Part,
        mapping: &Mapping,
        reader: &mut dyn SnapshotReader,
        table: &TargetTable,
        target: &mut dyn Target,
    ) -> Result<u64> {
        let (mut chunk, mut ends, mut rows) = (Vec::new(), vec![0], 0);
        let mut send = |chunk: &mut Vec<u8>, ends: &mut Vec<usize>| {
            let images: Vec<_> = ends
                .windows(2)
                .map(|span| Images { old: Row::default(), new: Row::new(&chunk[span[0]..span[1]]) })
                .collect();
            if !images.is_empty() {
                target.execute(&Step { table, action: Action::Insert, rows: &images, is_set: true })?;
            }
            rows += images.len() as u64;
            self.bar.inc(images.len() as u64);
            chunk.clear();
            ends.truncate(1);
            Ok(())
        };
        reader.read(part, &mut |row| {
            mapping.map(row, &mut chunk).map_err(|misfit| {
                let column = mapping.source_of(misfit.target_column).unwrap_or(0);
                let value = show(
                    row.values(column + 1).last().unwrap_or(Value::Absent),
                    part.table.columns[column].kind,
                );
                anyhow!(
                    "the column {} cannot hold {value}: {}",
                    table.columns[misfit.target_column].name,
                    misfit.reason
                )
            })?;
            ends.push(chunk.len());
            if chunk.len() + ends.len() * size_of::<Images<'_>>() < CHUNK_BYTES {
                Ok(())
            } else {
                send(&mut chunk, &mut ends)
            }
        })?;
        send(&mut chunk, &mut ends)?;
        Ok(rows)
    }
}
