//! SQLite: capture by triggers into a change table, and apply in the same process as the database.

mod apply;
mod capture;
mod catalog;
mod checkpoint;
mod file;
mod schema;
mod snapshot;
mod triggers;
mod watch;

use anyhow::Result;

use super::{Capture, CaptureSpec, Catalog, Database, Engine, Snapshot, Target};
use crate::home::registry::Registration;

const SCHEMA: &str = "main";

pub struct Sqlite;

impl Engine for Sqlite {
    fn scheme(&self) -> &'static str {
        "sqlite"
    }

    fn catalog(&self, database: &Database) -> Result<Box<dyn Catalog>> {
        Ok(Box::new(catalog::Session::open(database)?))
    }

    fn capture(&self, database: &Database, spec: &CaptureSpec<'_>) -> Result<Box<dyn Capture>> {
        Ok(Box::new(capture::Stream::open(database, spec)?))
    }

    fn snapshot(&self, database: &Database, capture: &Registration, _: usize) -> Result<Snapshot> {
        snapshot::take(database, capture)
    }

    fn target(&self, database: &Database, fire_triggers: bool) -> Result<Box<dyn Target>> {
        Ok(Box::new(apply::Applier::open(database, fire_triggers)?))
    }
}
