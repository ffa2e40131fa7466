//! Looks through a stretch of a server's log, at all but its rows.

use std::time::Duration;

use anyhow::Result;

use super::super::login;
use super::{Dump, Events, Groups, Gtids, Place, Seen, Start};
use crate::engine::Database;
use crate::lcr::TableName;

const PATIENCE: Duration = Duration::from_millis(100);

pub struct Scan {
    database: Database,
    dump: Dump,
    pub groups: Groups,
}

impl Scan {
    /// `gtids` are those before the offset.
    pub fn open(database: &Database, file: &str, offset: u64, gtids: Option<Gtids>) -> Result<Self> {
        let dump = Dump::open(login::open(database)?, Start::At(file, offset))?;
        Ok(Self {
            database: database.clone(),
            dump,
            groups: Groups::new(gtids, database.home.path("dirtmp")),
        })
    }

    /// `written` hears once of each table that has rows.
    pub fn step(&mut self, written: &mut dyn FnMut(&TableName)) -> Result<Seen> {
        self.database.check_not_stopped()?;
        let Some(raw) = self.dump.next(PATIENCE)? else { return Ok(Seen::Nothing) };
        self.groups.take(raw, &mut |name| {
            written(name);
            false
        })
    }

    /// Whether another group has ended, at `end` or before. Its statements are then in the spool.
    pub fn next_group(&mut self, end: Place, written: &mut dyn FnMut(&TableName)) -> Result<bool> {
        while self.groups.place < end {
            if let Seen::Group(_) = self.step(written)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
