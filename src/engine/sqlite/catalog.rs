//! Set-up and inspection of an SQLite database.

use std::time::{Duration, Instant};

use anyhow::Result;
use rusqlite::{Connection, params};

use super::capture::{self, Anchor};
use super::file::{File, OrFault, has_table, rows};
use super::triggers::{ANCHOR, NOW};
use super::watch::{self, Plan};
use super::{SCHEMA, checkpoint, schema};
use crate::engine::{Catalog, CheckpointRow, Database, Fault, Logging, TableInfo};
use crate::home::registry::Registration;
use crate::lcr::{Position, TableName};
use crate::rules::Selection;
use crate::trail::Source;

const LOCK_PATIENCE: Duration = Duration::from_secs(30);

pub struct Session {
    file: File,
    notices: Vec<String>,
}

impl Session {
    pub fn open(database: &Database) -> Result<Self> {
        Ok(Self { file: File::open(database)?, notices: Vec::new() })
    }

    fn write<T>(&mut self, mut change: impl FnMut(&Connection) -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            match self.file.use_wal().and_then(|notice| {
                self.notices.extend(notice);
                self.file.write(&mut change)
            }) {
                Err(error) if Fault::is_transient(&error) && started.elapsed() < LOCK_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                result => return result,
            }
        }
    }
}

pub fn tables(connection: &Connection) -> Result<Vec<TableInfo>> {
    let watched = watch::watched(connection)?;
    let describe = |table: schema::Listed| TableInfo {
        logging: match watched
            .iter()
            .find(|watched| watched.name == table.name.table && watched.has_triggers())
        {
            Some(watched) if watched.logged.key_only => Logging::KeyColumns,
            Some(_) => Logging::AllColumns,
            None => Logging::Nothing,
        },
        obstacle: table.is_virtual.then_some("it is a virtual table, which cannot have triggers"),
        name: table.name,
    };
    Ok(schema::tables(connection)?.into_iter().map(describe).collect())
}

impl Catalog for Session {
    fn login(&self) -> String {
        self.file.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn database(&self) -> String {
        self.login()
    }

    fn default_schema(&self) -> String {
        SCHEMA.into()
    }

    fn instance(&mut self) -> Result<String> {
        Ok(format!("{:?}", self.file.opened))
    }

    fn tables(&mut self) -> Result<Vec<TableInfo>> {
        tables(&self.file.connection)
    }

    fn set_logging(&mut self, table: &TableName, logging: Logging) -> Result<()> {
        let name = &table.table;
        let is_still_wanted = self.write(|connection| {
            let before = watch::watched(connection)?.into_iter().find(|watched| watched.name == *name);
            if logging != Logging::Nothing {
                watch::create_tables(connection)?;
                return watch::install(
                    connection,
                    name,
                    before.as_ref(),
                    Some(logging == Logging::KeyColumns),
                )
                .map(|()| false);
            }
            let Some(before) = before else { return Ok(false) };
            watch::drop_triggers(connection, &before)?;
            connection
                .execute("UPDATE redotrail_watched SET is_trandata = 0 WHERE name = ?1", [name])
                .or_fault()?;
            watch::tidy(connection)?;
            Ok(watch::readers(connection)?.iter().any(|reader| reader.wanted.contains(name)))
        })?;
        self.notices.extend(is_still_wanted.then(|| {
            format!("An extract captures {table}, and will not run until ADD TRANDATA is run for it again.")
        }));
        Ok(())
    }

    fn register(&mut self, id: &str, epoch: u16, selection: Option<&Selection>) -> Result<Registration> {
        let anchor = self.write(|connection| {
            watch::create_tables(connection)?;
            let known = serde_json::to_string(&watch::table_names(connection)?)?;
            connection
                .execute("INSERT INTO redotrail_readers VALUES (?1, 0, '[]', ?2)", [id, &known])
                .or_fault()?;
            let watched = watch::watched(connection)?;
            let plan = match selection {
                Some(selection) => Plan::for_selection(connection, id, selection)?,
                None => Plan::make(connection, id, |name, _| {
                    watched.iter().any(|watched| watched.name == name && watched.is_trandata)
                })?,
            };
            plan.carry_out(connection)?;
            let sql =
                format!("INSERT INTO redotrail_changes (op, at, v1) VALUES ('{ANCHOR}', {NOW}, random())");
            connection.execute_batch(&sql).or_fault()?;
            let anchor = Anchor::newest(connection)?.0;
            connection
                .execute(
                    "UPDATE redotrail_readers SET acknowledged = ?2 WHERE id = ?1",
                    params![id, anchor.id],
                )
                .or_fault()?;
            Ok(anchor)
        })?;
        // A file has no identity of its own; this one is the file that holds the capture's row.
        let source = Source {
            engine: "sqlite".into(),
            database: self.database(),
            identity: id.to_owned(),
            default_schema: SCHEMA.into(),
        };
        Ok(Registration { id: id.to_owned(), source, start: anchor.mark(epoch), seal: String::new() })
    }

    fn unregister(&mut self, id: &str) -> Result<bool> {
        if !watch::readers(&self.file.connection)?.iter().any(|reader| reader.id == id) {
            return Ok(false);
        }
        self.write(|connection| {
            connection.execute("DELETE FROM redotrail_readers WHERE id = ?1", [id]).or_fault()?;
            watch::tidy(connection).map(|()| true)
        })
    }

    fn barrier(&mut self, capture: &Registration, selection: &Selection) -> Result<Position> {
        capture::check_registered(&self.file.connection, &capture.id)?;
        if !Plan::for_new_tables(&self.file.connection, &capture.id, selection)?.is_empty() {
            let notices = self.write(|connection| {
                Plan::for_new_tables(connection, &capture.id, selection)?.carry_out(connection)
            })?;
            self.notices.extend(notices);
        }
        Ok(Anchor::newest(&self.file.connection)?.0.mark(capture.start.position.epoch).position)
    }

    fn create_checkpoint_table(&mut self) -> Result<String> {
        self.write(checkpoint::create_table).map(|()| checkpoint::TABLE.into())
    }

    fn checkpoints(&mut self) -> Result<Option<Vec<CheckpointRow>>> {
        let sql = "SELECT group_name, position FROM redotrail_checkpoints ORDER BY 1";
        let list = || rows(&self.file.connection, sql, [], |row| Ok((row.get(0)?, row.get(1)?)));
        has_table(&self.file.connection, checkpoint::TABLE)?.then(list).transpose()
    }

    fn drop_checkpoint_table(&mut self) -> Result<()> {
        self.write(|connection| {
            connection
                .execute_batch("DROP TABLE redotrail_checkpoints; DROP TABLE IF EXISTS redotrail_loads")
                .or_fault()
        })
    }

    fn delete_checkpoint(&mut self, key: &str) -> Result<()> {
        if has_table(&self.file.connection, checkpoint::TABLE)? {
            self.write(|connection| checkpoint::delete(connection, key))?;
        }
        Ok(())
    }

    fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }
}
