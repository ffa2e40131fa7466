//! Checks deferrable unique constraints. The server does that with a trigger, and so not at all in
//! a session that suppresses triggers: it would keep a duplicate for good.

use anyhow::Result;
use foldhash::HashMap;
use serde_json::json;

use super::connection::Connection;
use super::describe::PgTable;
use crate::engine::{Fault, FaultKind, Images, joined};

/// Past this many, the keys that are not duplicated at the moment are dropped.
const MAX_WRITTEN_KEYS: usize = 50_000;

#[derive(Default)]
pub struct WrittenKeys {
    /// By table handle and number of the constraint.
    keys: HashMap<(usize, usize), Vec<Vec<String>>>,
    added: usize,
}

impl WrittenKeys {
    pub fn add(&mut self, table: &PgTable, rows: &[Images<'_>]) {
        for (constraint, columns) in table.unchecked_keys.iter().enumerate() {
            let key = |row: &Images<'_>| {
                let value = |column: &usize| {
                    Some(String::from_utf8_lossy(row.new.values(column + 1).last()?.bytes()?).into_owned())
                };
                columns.iter().map(value).collect::<Option<Vec<String>>>()
            };
            self.keys
                .entry((table.shared.handle, constraint))
                .or_default()
                .extend(rows.iter().filter_map(key));
            self.added += rows.len();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.added > MAX_WRITTEN_KEYS
    }

    /// Keeps the keys that more than one row has now. The connection must be at rest.
    pub fn sift(&mut self, connection: &mut Connection, tables: &[PgTable]) -> Result<()> {
        for (&(handle, constraint), keys) in &mut self.keys {
            let table = &tables[handle];
            let matches =
                joined(table.unchecked_keys[constraint].iter().enumerate(), " AND ", |(index, column)| {
                    let column = &table.columns[*column];
                    format!(
                        "t.{} {} (k.key ->> {index})::{}",
                        column.name, column.operator, column.stored_type
                    )
                });
            let sql = format!(
                "SELECT k.key FROM jsonb_array_elements($1) k (key) WHERE (SELECT count(*) FROM {} t WHERE {matches}) > 1",
                table.only
            );
            let duplicated = connection.query(&sql, &[&json!(keys).to_string()])?;
            *keys =
                duplicated.iter().map(|row| serde_json::from_str(row.text(0))).collect::<Result<_, _>>()?;
        }
        self.keys.retain(|_, keys| !keys.is_empty());
        self.added = 0;
        Ok(())
    }

    /// The check at the end of a transaction.
    pub fn check(&mut self, connection: &mut Connection, tables: &[PgTable]) -> Result<()> {
        self.sift(connection, tables)?;
        let Some(((handle, constraint), keys)) = std::mem::take(&mut self.keys).into_iter().next() else {
            return Ok(());
        };
        let table = &tables[handle];
        let columns =
            joined(&table.unchecked_keys[constraint], ", ", |column| table.columns[*column].name.clone());
        let message = format!(
            "duplicate key in {}: two rows have ({columns}) = ({})",
            table.shared.name,
            keys[0].join(", ")
        );
        Err(Fault::error(FaultKind::Duplicate, message))
    }
}
