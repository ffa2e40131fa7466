//! SQLite's counterpart of sequences: the counter of an INTEGER PRIMARY KEY.

use anyhow::Result;
use rusqlite::params;

use super::catalog::Session;
use super::file::{OrFault, has_table, rows};
use super::objects::statement_of;
use super::schema::{self, Layout};
use crate::engine::{Fault, Sequence, Unstreamed, quote};

impl Session {
    /// The key's column and the last number that it has had.
    fn counter(&self, table: &str) -> Result<Option<(String, i64)>> {
        let connection = &self.file.connection;
        let layout = Layout::read(connection, table)?;
        let Some(column) = layout.rowid_column else { return Ok(None) };
        let mut numbers: Vec<i64> = rows(
            connection,
            &format!("SELECT coalesce(max({}), 0) FROM {}", layout.column(column), quote(table)),
            [],
            |row| row.get(0),
        )?;
        if has_table(connection, "sqlite_sequence")? {
            numbers.extend(rows(
                connection,
                "SELECT seq FROM sqlite_sequence WHERE name = ?1",
                [table],
                |row| row.get::<_, i64>(0),
            )?);
        }
        Ok(Some((layout.fields[column].name.clone(), numbers.into_iter().max().unwrap_or(0))))
    }
}

impl Unstreamed for Session {
    fn sequences(&mut self) -> Result<Vec<Sequence>> {
        let mut sequences = Vec::new();
        for name in schema::tables(&self.file.connection)?
            .into_iter()
            .filter(|table| !table.is_virtual)
            .map(|table| table.name)
        {
            if let Some((column, last @ 1..)) = self.counter(&name.table)? {
                sequences.push(Sequence {
                    column: Some((name.clone(), column)),
                    name,
                    users: Vec::new(),
                    state: Ok((last, true)),
                });
            }
        }
        Ok(sequences)
    }

    /// Without AUTOINCREMENT, a table numbers new rows after its highest, which needs no help.
    fn advance(&mut self, like: &Sequence) -> Result<Option<bool>> {
        let Some((table, column)) = &like.column else { return Ok(None) };
        let table = &table.table;
        if !statement_of(&self.file.connection, table)?.to_uppercase().contains("AUTOINCREMENT") {
            return Ok(None);
        }
        let Some((_, reached)) = self.counter(table)?.filter(|(name, _)| name.eq_ignore_ascii_case(column))
        else {
            return Ok(None);
        };
        let (last, is_used) = like.state.clone().map_err(anyhow::Error::msg)?;
        let last = last.saturating_sub((!is_used).into());
        if last > reached {
            self.write(|connection| {
                connection.execute("DELETE FROM sqlite_sequence WHERE name = ?1 AND seq < ?2", params![table, last]).or_fault()?;
                let sql = "INSERT INTO sqlite_sequence SELECT ?1, ?2 WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = ?1)";
                connection.execute(sql, params![table, last]).or_fault()
            })?;
        }
        Ok(Some(last > reached))
    }

    fn open_writers(&mut self) -> Result<Vec<String>> {
        match self.file.write(|_| Ok(())) {
            Err(error) if Fault::is_transient(&error) => {
                Ok(vec!["a connection that holds the write lock".into()])
            }
            locked => locked.map(|()| Vec::new()),
        }
    }
}
