//! Set-up and inspection of an SQLite database.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rusqlite::{Connection, params};
use rustix::fs::Access;

use super::capture::{self, Anchor};
use super::file::{File, OrFault, has_table, rows};
use super::plan::Plan;
use super::triggers::{ANCHOR, NOW};
use super::{NAME, SCHEMA, checkpoint, objects, record, schema, watch};
use crate::engine::source::ENQUEUE_BY_INSERT;
use crate::engine::{Catalog, CheckpointRow, Database, Fault, FaultKind, Logging, TableInfo};
use crate::home::registry::Registration;
use crate::lcr::schema::Object;
use crate::lcr::{Mark, Position, TableName};
use crate::rules::Selection;
use crate::trail::Source;

const LOCK_PATIENCE: Duration = Duration::from_secs(30);

pub struct Session {
    pub(super) file: File,
    notices: Vec<String>,
}

impl Session {
    pub fn open(database: &Database) -> Result<Self> {
        Ok(Self { file: File::open(database)?, notices: Vec::new() })
    }

    pub(super) fn write<T>(&mut self, mut change: impl FnMut(&Connection) -> Result<T>) -> Result<T> {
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

    /// Returns those that are watched, and are lifted now or were before.
    fn lift_all(&mut self, tables: &[TableName], is_lifted: bool) -> Result<Vec<TableName>> {
        if !has_table(&self.file.connection, "redotrail_watched")? {
            return Ok(Vec::new());
        }
        self.write(|connection| {
            // What has changed so far is logged while the triggers can still tell of it.
            let (watched, mut changed) =
                (record::around(connection, || watch::by_name(connection))?, Vec::new());
            for (table, watched) in
                tables.iter().filter_map(|table| Some((table, watched.get(&table.table)?)))
            {
                if is_lifted {
                    watch::drop_triggers(connection, watched)?;
                }
                changed.extend((is_lifted || watched.is_lifted).then(|| table.clone()));
            }
            set_each(connection, tables, if is_lifted { "is_lifted = 1" } else { "is_lifted = 0" })?;
            record::around(connection, || Ok(changed))
        })
    }

    fn stop_logging(&mut self, tables: &[TableName]) -> Result<()> {
        let lifted = self.lift_all(tables, true)?;
        if lifted.is_empty() {
            return Ok(());
        }
        let readers = self.write(|connection| {
            set_each(connection, &lifted, "is_trandata = 0")?;
            watch::tidy(connection).and_then(|()| watch::readers(connection))
        })?;
        let wanted =
            lifted.iter().filter(|table| readers.iter().any(|reader| reader.wanted.contains(&table.table)));
        self.notices.extend(wanted.map(|table| {
            format!("An extract captures {table}. It sees none of its changes until ADD TRANDATA, and then has it loaded again.")
        }));
        Ok(())
    }
}

fn set_each(connection: &Connection, tables: &[TableName], assignment: &str) -> Result<()> {
    let sql = format!("UPDATE redotrail_watched SET {assignment} WHERE name = ?1");
    tables.iter().try_for_each(|table| connection.execute(&sql, [&table.table]).or_fault().map(drop))
}

pub fn tables(connection: &Connection) -> Result<Vec<TableInfo>> {
    let watched = watch::by_name(connection)?;
    let describe = |table: schema::Listed| TableInfo {
        logging: match watched.get(&table.name.table).filter(|watched| watched.has_triggers()) {
            Some(watched) if watched.logged.key_only => Logging::KeyColumns,
            Some(_) => Logging::AllColumns,
            None => Logging::Nothing,
        },
        obstacle: table
            .is_virtual
            .then_some("it is a virtual table, which cannot have triggers")
            .map(Into::into),
        name: table.name,
        likeness: Default::default(),
        is_unlogged: false,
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
        self.set_logging_of_all(std::slice::from_ref(table), logging).map(drop)
    }

    fn set_logging_of_all(&mut self, tables: &[TableName], logging: Logging) -> Result<bool> {
        if logging == Logging::Nothing {
            return self.stop_logging(tables).map(|()| true);
        }
        self.write(|connection| {
            watch::create_tables(connection)?;
            set_each(connection, tables, "is_lifted = 0")?;
            let install = || {
                let watched = watch::by_name(connection)?;
                tables.iter().try_for_each(|TableName { table, .. }| {
                    watch::install(
                        connection,
                        table,
                        watched.get(table),
                        Some(logging == Logging::KeyColumns),
                    )
                })
            };
            if watch::readers(connection)?.is_empty() {
                install()
            } else {
                record::around(connection, install)
            }
        })
        .map(|()| true)
    }

    fn lift(&mut self, table: &TableName, is_lifted: bool) -> Result<bool> {
        self.lift_all(std::slice::from_ref(table), is_lifted).map(|changed| !changed.is_empty())
    }

    /// A file has no identity of its own; this one is the file that holds the capture's row.
    fn identify(&mut self, id: &str) -> Result<Source> {
        let (database, default_schema) = (self.database(), SCHEMA.into());
        Ok(Source {
            engine: NAME.into(),
            database,
            identity: id.to_owned(),
            default_schema,
            capture: id.to_owned(),
        })
    }

    fn source_problems(&mut self, selection: &Selection) -> Result<Vec<String>> {
        let mut problems = self.target_problems(&[])?;
        for table in
            self.tables()?.iter().filter(|table| table.obstacle.is_none() && selection.takes(&table.name))
        {
            let layout = schema::Layout::read(&self.file.connection, &table.name.table);
            problems.extend(
                layout.and_then(|layout| watch::check_width(&layout)).err().map(|error| format!("{error}.")),
            );
        }
        Ok(problems)
    }

    fn target_problems(&mut self, _: &[Object]) -> Result<Vec<String>> {
        // SQLite keeps its log beside the file that a link leads to.
        let path = self.file.path.canonicalize()?;
        let is_shut = |folder: &&Path| rustix::fs::access(*folder, Access::WRITE_OK).is_err();
        let shut =
            [self.file.connection.is_readonly(SCHEMA)?.then_some(&*path), path.parent().filter(is_shut)];
        let tell = |path: &Path| {
            format!(
                "{} cannot be written. Let this account write the database and its folder.",
                path.display()
            )
        };
        Ok(shut.into_iter().flatten().map(tell).collect())
    }

    fn objects(&mut self) -> Result<Vec<Object>> {
        let _one_schema = self.file.connection.unchecked_transaction()?;
        objects::all(&self.file.connection)
    }

    fn register(
        &mut self,
        id: &str,
        epoch: u16,
        selection: Option<&Selection>,
        _: bool,
    ) -> Result<Registration> {
        let anchor = self.write(|connection| {
            watch::create_tables(connection)?;
            record::around(connection, || Ok(()))?;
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
        let source = self.identify(id)?;
        Ok(Registration { id: id.to_owned(), source, start: anchor.mark(epoch), seal: String::new() })
    }

    fn unregister(&mut self, id: &str, _: bool) -> Result<bool> {
        if !watch::readers(&self.file.connection)?.iter().any(|reader| reader.id == id) {
            return Ok(false);
        }
        self.write(|connection| {
            connection.execute("DELETE FROM redotrail_readers WHERE id = ?1", [id]).or_fault()?;
            watch::tidy(connection).map(|()| true)
        })
    }

    fn log_held(&mut self, id: &str, _: &Mark) -> Result<Option<u64>> {
        capture::bytes_held(&self.file.connection, id).map(Some)
    }

    fn barrier(&mut self, capture: &Registration, selection: &Selection) -> Result<Position> {
        capture::check_registered(&self.file.connection, &capture.id)?;
        let plan = |connection: &Connection| Plan::for_new_tables(connection, &capture.id, selection);
        let one_schema = self.file.connection.unchecked_transaction()?;
        let is_in_step = !record::is_behind(&one_schema)? && plan(&one_schema)?.is_empty();
        drop(one_schema);
        if !is_in_step {
            let notices = self
                .write(|connection| record::around(connection, || plan(connection)?.carry_out(connection)))?;
            self.notices.extend(notices);
        }
        let mut lifted =
            watch::watched(&self.file.connection)?.into_iter().filter(|watched| watched.is_lifted);
        if let Some(watched) = lifted.find(|watched| selection.takes(&TableName::new(SCHEMA, &watched.name)))
        {
            return Err(Fault::error(
                FaultKind::Busy,
                format!("the triggers on {} are lifted; run RESTORE TRIGGERS", watched.name),
            ));
        }
        Ok(Anchor::newest(&self.file.connection)?.0.mark(capture.start.position.epoch).position)
    }

    fn create_checkpoint_table(&mut self) -> Result<String> {
        self.write(checkpoint::create_table).map(|()| checkpoint::TABLE.into())
    }

    fn checkpoints(&mut self) -> Result<Option<Vec<CheckpointRow>>> {
        let sql = format!("SELECT {} FROM redotrail_checkpoints ORDER BY 1", CheckpointRow::COLUMNS);
        let list = || {
            rows(&self.file.connection, &sql, [], |row| {
                Ok(CheckpointRow { group: row.get(0)?, position: row.get(1)?, state: row.get(2)? })
            })
        };
        has_table(&self.file.connection, checkpoint::TABLE)?.then(list).transpose()
    }

    fn drop_checkpoint_table(&mut self) -> Result<()> {
        self.write(checkpoint::drop_tables)
    }

    fn drop_tables_if_unused(&mut self) -> Result<()> {
        if checkpoint::is_in_use(&self.file.connection)? { Ok(()) } else { self.drop_checkpoint_table() }
    }

    fn delete_checkpoint(&mut self, key: &str) -> Result<()> {
        if has_table(&self.file.connection, checkpoint::TABLE)? {
            self.write(|connection| checkpoint::delete(connection, key))?;
        }
        Ok(())
    }

    /// The view is there as soon as anything is captured.
    fn prepare_messages(&mut self) -> Result<String> {
        Ok(ENQUEUE_BY_INSERT.into())
    }

    fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }
}
