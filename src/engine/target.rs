//! What an engine offers as a target.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::{Definer, Fault, FaultKind, OwnTable, RawForm, RawSink, Savepoint, TwoWay, UserStatement};
use crate::home::registry::Replicat;
use crate::lcr::{Definition, Kind, Position, Row, TableName, Value};
use crate::rules::{Argument, Found, Slot, TargetName};

#[derive(Debug, Clone)]
pub struct TargetTable {
    /// The engine's own number for the table, good until `Target::forget_tables`.
    pub handle: usize,
    pub name: TableName,
    pub columns: Vec<Slot>,
    /// The columns by which rows are found; empty if whole rows must be matched.
    pub key: Vec<usize>,
    /// The target enforces, row by row, that `key` is unique.
    pub key_is_unique: bool,
    /// The columns of each constraint that two rows can collide on before a transaction ends.
    pub unique_keys: Vec<Vec<usize>>,
    /// Columns that an update cannot set, though an insert can.
    pub fixed_columns: Vec<usize>,
    /// Columns that the source sends nothing for, and which an update lets the target stamp with its own time.
    pub unfed_columns: Vec<usize>,
    /// Triggers or foreign keys will run, so every change must be applied, and in order.
    pub is_watched: bool,
    pub partitions: Vec<TableName>,
}

impl TargetTable {
    pub fn kind(&self, column: usize) -> Kind {
        self.columns[column].accepts.kind()
    }

    /// The places of those of the named columns that it has.
    pub fn places(&self, names: &[String]) -> Vec<usize> {
        let place = |name: &String| {
            let names = || self.columns.iter().map(|slot| &slot.name);
            names()
                .position(|own| own == name)
                .or_else(|| names().position(|own| own.eq_ignore_ascii_case(name)))
        };
        names.iter().filter_map(place).collect()
    }

    /// `row` with no other values than the key's.
    pub fn only_key(&self, row: Row<'_>) -> Vec<u8> {
        row.only(self.columns.len(), |column| self.key.contains(&column))
    }

    /// A row with these values in its key, and no others.
    pub fn row_with_key(&self, values: &[Value<'_>]) -> Vec<u8> {
        let mut row = Vec::new();
        for column in 0..self.columns.len() {
            self.key
                .iter()
                .position(|key| *key == column)
                .map_or(Value::Absent, |place| values[place])
                .append_to(&mut row);
        }
        row
    }

    /// The key's values as one string of bytes, if `row` has them all.
    pub fn key_of<'a>(&self, row: Row<'a>) -> Option<Cow<'a, [u8]>> {
        let value = |column: &usize| row.values(self.columns.len()).nth(*column)?.bytes();
        match &self.key[..] {
            [] => None,
            [column] => value(column).map(Cow::Borrowed),
            columns => {
                let mut packed = Vec::new();
                columns.iter().try_for_each(|column| {
                    value(column).map(|bytes| Value::Bytes(bytes).append_to(&mut packed))
                })?;
                Some(Cow::Owned(packed))
            }
        }
    }

    /// Whether `row` has a value, and not NULL, in every key column.
    pub fn has_key(&self, row: Row<'_>) -> bool {
        let values = row.values(self.columns.len()).enumerate();
        let mut known = values.filter(|(column, value)| value.bytes().is_some() && self.key.contains(column));
        self.key.len().checked_sub(1).is_some_and(|last| known.nth(last).is_some())
    }
}

/// What makes the order of changes to different rows of a table matter.
pub struct Ties {
    /// Deferrable ones too.
    pub unique_keys: Vec<UniqueKey>,
    /// Columns in which values can be equal that differ by more than their kind explains, as under most collations.
    pub lax_columns: Vec<usize>,
    /// A foreign key that is enforced in this session changes the rows that refer to this table.
    pub cascades: bool,
}

#[derive(PartialEq)]
pub struct UniqueKey {
    /// Two rows collide only if they are equal in these. Expressions and prefixes are not among them.
    pub columns: Vec<usize>,
    /// Every column that has a say in whether they do.
    pub depends_on: Vec<usize>,
    pub has_distinct_nulls: bool,
}

/// A row before and after, in the target's columns and form.
#[derive(Debug, Clone, Copy)]
pub struct Images<'a> {
    pub old: Row<'a>,
    pub new: Row<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Action {
    /// Removes the one row that has all the old values.
    Delete,
    /// Changes the one row that has all the old values.
    Update,
    /// Checks that no row has the key of the old values.
    CheckVacant,
    Insert,
}

/// One action on some rows of one table. The same columns are absent in all of them, and all or
/// none have a key.
pub struct Step<'a> {
    pub table: &'a TargetTable,
    pub action: Action,
    pub rows: &'a [Images<'a>],
    /// No two rows affect each other, so they can go in one statement. Otherwise they go in order.
    pub is_set: bool,
}

/// What a row that is read is kept safe from, until the transaction ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lock {
    Nothing,
    Deletion,
    Change,
}

pub struct RawRows<'a> {
    pub source: &'a Definition,
    pub table: &'a TargetTable,
    /// Where each of the source's columns goes.
    pub columns: &'a [usize],
}

/// The columns that a step's statement names. Steps of one shape share a prepared statement.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// Old values that find the row by index.
    pub key: Vec<usize>,
    /// At most one row has those.
    pub key_is_unique: bool,
    /// Other old values that the row must have.
    pub compared: Vec<usize>,
    /// New values to write. An update leaves out those that no row of the step changes.
    pub written: Vec<usize>,
}

impl Shape {
    pub fn of(table: &TargetTable, action: Action, rows: &[Images<'_>]) -> Self {
        let columns = table.columns.len();
        let old = rows.first().map(|row| row.old).unwrap_or_default();
        let key = if table.has_key(old) { table.key.clone() } else { Vec::new() };
        let is_compared = |(column, value): &(usize, Value<'_>)| {
            action != Action::CheckVacant && value.is_present() && !key.contains(column)
        };
        let compared =
            old.values(columns).enumerate().filter(is_compared).map(|(column, _)| column).collect();
        let mut is_written = vec![false; columns];
        for row in if action == Action::Update { rows } else { &rows[..rows.len().min(1)] } {
            for (written, (old, new)) in is_written.iter_mut().zip(row.old.beside(row.new, columns)) {
                *written |= new.is_present() && new != old;
            }
        }
        let written = (0..columns).filter(|column| is_written[*column]).collect();
        Self { key_is_unique: table.key_is_unique && !key.is_empty(), key, compared, written }
    }

    /// For each column, which of the parameters its old value is, and which its new one.
    pub fn places(&self, columns: usize) -> Vec<[Option<usize>; 2]> {
        let old = self.key.iter().chain(&self.compared).map(|column| (*column, 0));
        let mut places = vec![[None; 2]; columns];
        for (place, (column, side)) in old.chain(self.written.iter().map(|column| (*column, 1))).enumerate() {
            places[column][side] = Some(place);
        }
        places
    }

    /// Refills `out` with a row's parameters: key, compared and written values, in that order.
    pub fn parameters<'a>(&self, columns: usize, row: Images<'a>, out: &mut Vec<Value<'a>>) {
        out.clear();
        out.resize(2 * columns, Value::Absent);
        for (place, (old, new)) in row.old.beside(row.new, columns).enumerate() {
            (out[place], out[columns + place]) = (old, new);
        }
        let written = self.written.iter().map(|column| columns + column);
        for index in self.key.iter().chain(&self.compared).copied().chain(written) {
            out.push(out[index]);
        }
        out.drain(..2 * columns);
    }
}

/// A replicat's demand for its checkpoint row.
pub struct Claim<'a> {
    pub name: &'a str,
    pub key: &'a str,
    /// Identifies this process.
    pub owner: &'a str,
    /// The epoch that this process last held, if it is connecting again.
    pub held_epoch: Option<i64>,
}

impl Claim<'_> {
    /// A process that was replaced must not take the row back.
    pub(super) fn check_not_replaced(&self, owner: &str, epoch: i64) -> Result<()> {
        ensure!(owner == self.owner || self.held_epoch.is_none_or(|held| epoch <= held), FENCED);
        Ok(())
    }
}

pub(super) const FENCED: &str = "another process has taken over this group's checkpoint in the target, or the \
    checkpoint was removed; make sure that only one copy of this home is running";

const ONE_WRITER: &str = "the target takes one writer at a time";

pub struct Claimed {
    pub epoch: i64,
    /// What the last commit stored; `None` before the first.
    pub state: Option<String>,
}

/// Whose loads are meant. Repositioning a replicat voids the finished ones, as it does its checkpoint.
#[derive(Clone, Copy)]
pub struct LoadKey<'a> {
    pub group: &'a str,
    pub generation: u32,
}

impl<'a> LoadKey<'a> {
    pub fn of(replicat: &'a Replicat) -> Self {
        Self { group: &replicat.key, generation: replicat.generation }
    }

    /// For loads that hold for any replicat of this capture's changes.
    pub fn of_capture(id: &'a str) -> Self {
        Self { group: id, generation: 0 }
    }
}

/// By the text of each target table's name: the position that it was loaded at, or `None` if its
/// load is unfinished.
pub type Loads = BTreeMap<String, Option<Position>>;

pub(super) fn parse_loads(rows: impl Iterator<Item = (String, Option<String>)>) -> Result<Loads> {
    let parse = |(table, position): (String, Option<String>)| {
        Ok((table, position.map(|text| text.parse()).transpose().map_err(anyhow::Error::msg)?))
    };
    rows.map(parse).collect()
}

#[derive(Clone, Copy, PartialEq)]
pub enum LoadState {
    Unfinished,
    At(Position),
    /// Off the record.
    Forgotten,
}

impl LoadState {
    pub(super) fn position(self) -> Option<String> {
        if let Self::At(position) = self { Some(position.into()) } else { None }
    }
}

/// What a transaction records in the target beside its rows.
#[derive(Clone, Copy)]
pub enum Note<'a> {
    /// The commit fails unless this session still owns the checkpoint that it claimed.
    Checkpoint {
        position: &'a str,
        state: &'a str,
    },
    Nothing,
}

/// A session that applies changes. A transaction opens with the first write after a commit or
/// rollback. After an error of kind `Duplicate`, `NoMatch` or `Refused`, roll back before going on,
/// except after a `NoMatch` from `settle`, which leaves the transaction usable.
pub trait Target: TwoWay {
    /// What the server calls this session.
    fn session(&self) -> String {
        String::new()
    }
    /// Takes over the checkpoint row with a durable write, which shuts out earlier owners.
    fn claim(&mut self, claim: &Claim<'_>) -> Result<Claimed>;
    /// Makes this the session of an apply server, under a claim that another holds. Its checkpoint is the row of that
    /// number in `OwnTable::SERVERS`, a wait for a lock fails as `Busy` after a second, and the next claim ends it.
    fn serve(&mut self, _: &Claim<'_>, _number: usize) -> Result<()> {
        bail!(ONE_WRITER)
    }
    /// For a target that has several writers.
    fn ties(&mut self, _: &TargetTable) -> Result<Ties> {
        bail!(ONE_WRITER)
    }
    /// Fails if there is no such table, or if it cannot be written as the settings ask.
    fn table(&mut self, name: &TargetName) -> Result<Arc<TargetTable>>;
    fn default_schema(&self) -> &str;
    /// Makes `table` read the catalog again. Only between transactions.
    fn forget_tables(&mut self) -> Result<()>;
    /// May only queue the step, and report its failure from any later call up to `settle`.
    fn execute(&mut self, step: &Step<'_>) -> Result<()>;
    /// Inserts the rows that `read` gets from a source of this engine, with no look at their values.
    /// Returns their number, or `None` if it has no such way and did nothing.
    fn insert_raw(
        &mut self,
        _: &RawRows<'_>,
        _read: &mut dyn FnMut(RawForm, &mut RawSink<'_>) -> Result<()>,
    ) -> Result<Option<u64>> {
        Ok(None)
    }
    /// Empties tables, or just the named partition of each.
    fn truncate(&mut self, tables: &[(&TargetTable, Option<&TableName>)]) -> Result<()>;
    fn settle(&mut self) -> Result<()>;
    /// After an error, `Undo` makes the transaction usable again.
    fn savepoint(&mut self, step: Savepoint, name: &str) -> Result<()>;
    fn split(&self, sql: &str) -> Vec<UserStatement>;
    /// Fails if the database would refuse the statement whatever its values.
    fn check(&mut self, statement: &UserStatement) -> Result<()>;
    /// Says that nothing will be written, so that reading keeps no writer waiting.
    fn only_read(&mut self) {}
    /// Runs it in the open transaction, with an argument for each placeholder. Returns its first row.
    fn call(&mut self, statement: &UserStatement, arguments: &[Argument]) -> Result<Option<Found>>;
    /// Whether the table, or its partition of that name if it has one, holds any row.
    fn has_rows(&mut self, table: &TargetTable, partition: Option<&TableName>) -> Result<bool>;
    /// The name that SQL knows one of our tables by; `None` if it is not there and not to be created.
    fn own_table(&mut self, table: &OwnTable, creates: bool) -> Result<Option<String>>;
    /// What ends a query whose rows no other session may take before this one commits.
    fn for_update(&self) -> &'static str {
        " FOR UPDATE"
    }
    /// A row that has all the values of `like`.
    fn fetch(&mut self, table: &TargetTable, like: Row<'_>, lock: Lock) -> Result<Option<Vec<u8>>>;
    /// Deletes the row that has all the values of `old` and returns it, with every stored column.
    fn take(&mut self, table: &TargetTable, old: Row<'_>) -> Result<Option<Vec<u8>>>;
    /// Returns whether the commit is durable, as it always is when `durable` is asked for. Fails as
    /// `Stale` if a table that was written has changed since `table` described it: its values may
    /// have been cast wrongly.
    fn commit(&mut self, note: Note<'_>, durable: bool) -> Result<bool>;
    /// Leaves the target to work through what is queued while the caller goes on; with `commit`, as the whole of a
    /// transaction. Returns false, and does nothing, if it cannot. The next call that needs the session first waits for
    /// that work, and commits it. If it has failed, every call fails in the same way until `rollback`.
    fn send_ahead(&mut self, _commit: Option<(Note<'_>, bool)>) -> Result<bool> {
        Ok(false)
    }
    /// Passes on more of what was sent ahead, without waiting.
    fn keep_sending(&mut self) -> Result<()> {
        Ok(())
    }
    /// Succeeds if the transaction that was last sent ahead has committed.
    fn confirm_ahead(&mut self) -> Result<()> {
        bail!("nothing was sent ahead")
    }
    fn loads(&mut self, key: LoadKey<'_>) -> Result<Loads>;
    fn record_loads(&mut self, key: LoadKey<'_>, tables: &[String], state: LoadState) -> Result<()>;
    /// For changing the schema in the open transaction. It forgets the tables, and fails as `commit`
    /// would if one has changed.
    fn definer(&mut self, key: LoadKey<'_>) -> Result<Box<dyn Definer + '_>>;
    /// Whether each edit of a definer commits the open transaction, and cannot be rolled back.
    fn commits_at_ddl(&self) -> bool {
        false
    }
    /// Such a target sees to it that the edits from here to the next checkpoint are made once, however
    /// often they are begun for this position.
    fn begin_schema_change(&mut self, _: LoadKey<'_>, _: Position) -> Result<()> {
        Ok(())
    }
    /// It also drops here what was created outside a schema change, and never followed by a commit.
    fn undo_creations(&mut self, _: LoadKey<'_>) -> Result<()> {
        Ok(())
    }
    /// Fails if the table cannot take rows in any order, or be emptied by itself.
    fn check_loadable(&self, table: &TargetTable) -> Result<()>;
    /// Lets the target's planner learn what a load has put in a table.
    fn analyze(&mut self, table: &TargetTable) -> Result<()>;
    /// Makes a write fail that the database does not take in within this time.
    fn limit_stalls(&mut self, _: Duration) {}
    /// How many sessions can write at once.
    fn most_writers(&self) -> usize;
    fn rollback(&mut self) -> Result<()>;
    /// Fails if the database can no longer be reached. Only between transactions.
    fn probe(&mut self) -> Result<()>;
}

/// The error for a MAP whose target is not there.
pub(super) fn no_such_table(name: &TargetName, default_schema: &str) -> anyhow::Error {
    let message = format!(
        "the target has no table {}. Create it, or leave its source out with MAPEXCLUDE; then START the replicat",
        name.spelled(default_schema)
    );
    Fault::error(FaultKind::Absent, message)
}

/// The error for a truncated partition that the target cannot tell from the table's other rows.
pub(super) fn no_such_partition(table: &TableName, partition: &TableName) -> anyhow::Error {
    let message = format!(
        "the source truncated the partition {partition}, but the target's {table} has no partition of that name. \
         Delete its rows on the target, and START the replicat with IGNORETRUNCATES until it has passed this point"
    );
    Fault::error(FaultKind::Refused, message)
}
