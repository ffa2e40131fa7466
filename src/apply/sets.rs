//! The fast path: collapses the changes of each row into one, and sends each table's as a delete,
//! an update and an insert over many rows.
//!
//! The first old values of a row are compared by the target, and each later change's old values are
//! compared here with what the change before it left. Whatever cannot be collapsed safely goes in
//! order, after all that came before it in its table. Only the target's own CHECK, NOT NULL and
//! deferrable constraints miss the states that a row passes through.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry as Found;
use std::hash::{BuildHasher, Hash, Hasher};

use anyhow::Result;
use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};

use super::batch::{self, Entry};
use crate::engine::{Action, Images, Step, Target, TargetTable};
use crate::lcr::{Kind, Op, Row, Value};

/// From about this size, databases store a value apart from its row.
const LARGE_BYTES: usize = 2000;

type Execute<'a> = dyn FnMut(&Step<'_>) -> Result<()> + 'a;

pub fn apply(target: &mut dyn Target, entries: &[Entry<'_>]) -> Result<()> {
    for run in batch::runs(entries) {
        if run[0].op == Op::Truncate {
            batch::truncate(target, run)
        } else {
            apply_rows(run, &mut |step| target.execute(step))
        }?;
    }
    Ok(())
}

pub fn apply_rows(entries: &[Entry<'_>], execute: &mut Execute<'_>) -> Result<()> {
    // A trigger or foreign key may look at any table, so all that came before must be there.
    let stays_in_step = |a: &Entry<'_>, b: &Entry<'_>| {
        let (a, b) = (&a.route.table, &b.route.table);
        a.handle == b.handle || !a.is_watched && !b.is_watched
    };
    for stretch in entries.chunk_by(stays_in_step) {
        let mut tables: BTreeMap<usize, Pending<'_>> = BTreeMap::new();
        for run in stretch.chunk_by(|a, b| a.route.table.handle == b.route.table.handle) {
            let table = &run[0].route.table;
            let pending = tables.entry(table.handle).or_insert_with(|| Pending::new(table));
            pending.by_key.reserve(if table.key_is_unique { run.len() } else { 0 });
            run.iter().try_for_each(|entry| pending.add(execute, entry))?;
        }
        tables.values_mut().try_for_each(|pending| pending.send(execute))?;
    }
    Ok(())
}

/// The net effect of the changes to one row.
struct Net<'a> {
    /// The first change. Its old values are what the target must have.
    first: Images<'a>,
    /// The row was in the target before the batch.
    existed: bool,
    /// That row was deleted, so whatever is there `now` is a new one, with fresh defaults.
    was_deleted: bool,
    now: Option<Cow<'a, [u8]>>,
    /// It has been given a unique value that the target has yet to check.
    has_new_value: bool,
    rank: u128,
}

/// Orders rows much as an index on their key does, so that neighbours in a set share its pages.
fn rank(table: &TargetTable, row: Row<'_>) -> u128 {
    let Some(column) = table.key.first() else { return 0 };
    let value = row.values(column + 1).last().and_then(|value| value.bytes()).unwrap_or_default();
    let (mut rank, length) = ([0; 16], value.len().min(15));
    rank[0] = if table.kind(*column) == Kind::Integer { value.len() as u8 } else { 0 };
    rank[1..=length].copy_from_slice(&value[..length]);
    u128::from_be_bytes(rank)
}

/// One table's unsent changes: either a set of rows or a queue, never both.
struct Pending<'a> {
    table: &'a TargetTable,
    rows: Vec<Net<'a>>,
    by_key: HashMap<Cow<'a, [u8]>, usize>,
    /// The values, by column, that the set's updates take out of unique keys.
    freed: HashSet<(usize, Vec<u8>)>,
    /// By `unique_values`, the row to which the set gives them.
    taken: HashMap<u64, usize>,
    queue: Vec<(Action, Images<'a>)>,
}

impl<'a> Pending<'a> {
    fn new(table: &'a TargetTable) -> Self {
        Self {
            table,
            rows: Vec::new(),
            by_key: HashMap::default(),
            freed: HashSet::default(),
            taken: HashMap::default(),
            queue: Vec::new(),
        }
    }

    fn add(&mut self, execute: &mut Execute<'_>, entry: &Entry<'a>) -> Result<()> {
        let table = &*entry.route.table;
        let row = if entry.op == Op::Insert { entry.rows.new } else { entry.rows.old };
        let key = table.key_of(row).filter(|_| table.key_is_unique);
        let moves = if entry.op == Op::Update { unique_moves(table, entry.rows) } else { Vec::new() };
        let keeps_order = table.is_watched
            || entry.op != Op::Insert
                && (key.is_none() || moves.iter().any(|moved| moved.keeps_order(table)));
        // The target must see whether a value was taken while another row still had it.
        let frees_taken = (entry.op == Op::Delete || !moves.is_empty()) && !self.taken.is_empty() && {
            let own = key.as_ref().and_then(|key| self.by_key.get(key));
            unique_values(table, entry.rows.old)
                .any(|hash| self.taken.get(&hash).is_some_and(|taker| Some(taker) != own))
        };
        if frees_taken
            || !std::ptr::eq(table, self.table)
            || if keeps_order { !self.rows.is_empty() } else { !self.queue.is_empty() }
            || moves.iter().any(|moved| {
                moved.taken.as_ref().is_some_and(|taken| self.freed.contains(&(moved.column, taken.clone())))
            })
        {
            self.send(execute)?;
            self.table = table;
        }
        if keeps_order {
            self.queue.extend(entry.action().map(|action| (action, entry.rows)));
            return Ok(());
        }
        let has_new_value = entry.op == Op::Insert || !moves.is_empty();
        self.freed.extend(moves.into_iter().filter_map(|moved| Some((moved.column, moved.freed?))));
        for hash in has_new_value.then(|| unique_values(table, entry.rows.new)).into_iter().flatten() {
            let place = key.as_ref().and_then(|key| self.by_key.get(key));
            self.taken.insert(hash, place.copied().unwrap_or(self.rows.len()));
        }
        if let Some(key) = key {
            match self.by_key.entry(key) {
                Found::Vacant(vacant) => drop(vacant.insert(self.rows.len())),
                Found::Occupied(found) if self.rows[*found.get()].absorb(entry, has_new_value) => {
                    return Ok(());
                }
                // The change does not follow from the one before; the target will say who is right.
                Found::Occupied(_) => return self.send(execute).and_then(|()| self.add(execute, entry)),
            }
        }
        let now = (entry.op != Op::Delete).then_some(Cow::Borrowed(entry.rows.new.as_bytes()));
        self.rows.push(Net {
            first: entry.rows,
            existed: entry.op != Op::Insert,
            was_deleted: entry.op == Op::Delete,
            now,
            has_new_value,
            rank: rank(table, row),
        });
        Ok(())
    }

    fn send(&mut self, execute: &mut Execute<'_>) -> Result<()> {
        let (columns, mut set) = (self.table.columns.len(), Vec::with_capacity(self.rows.len()));
        let mut order = Vec::from_iter(self.rows.iter().enumerate().map(|(place, net)| (net.rank, place)));
        order.sort_unstable();
        let ranked = || order.iter().map(|(_, place)| &self.rows[*place]);
        // Deletes come first and inserts last, so that a unique value is free before it is taken.
        for action in [Action::Delete, Action::Update, Action::CheckVacant] {
            set.extend(ranked().filter_map(|net| net.rows_for(action)).map(|rows| (action, rows)));
        }
        let inserts = set.len();
        if set.iter().any(|(_, rows)| rows.new.as_bytes().len() >= LARGE_BYTES) {
            set.sort_by_cached_key(|(action, rows)| {
                (*action, Vec::from_iter(large_and_kept(*rows, columns)))
            });
        }
        set.extend(
            ranked().filter_map(|net| net.rows_for(Action::Insert)).map(|rows| (Action::Insert, rows)),
        );
        // Defaults, such as serial numbers, are drawn in the source's order.
        let draws_defaults =
            |(_, rows): &(Action, Images<'_>)| !rows.new.values(columns).all(|value| value.is_present());
        if !order.is_sorted_by_key(|(_, place)| *place) && set[inserts..].iter().any(draws_defaults) {
            set.truncate(inserts);
            set.extend(
                self.rows
                    .iter()
                    .filter_map(|net| net.rows_for(Action::Insert))
                    .map(|rows| (Action::Insert, rows)),
            );
        }
        send_steps(execute, self.table, &set, true)?;
        send_steps(execute, self.table, &self.queue, false)?;
        *self = Self::new(self.table);
        Ok(())
    }
}

impl<'a> Net<'a> {
    #[inline]
    fn rows_for(&self, action: Action) -> Option<Images<'_>> {
        let (old, now, none) = (self.first.old, self.now.as_deref().map(Row::new), Row::default());
        match action {
            Action::Delete if self.existed && self.was_deleted => Some(Images { old, new: none }),
            Action::Update if self.existed && !self.was_deleted => now.map(|new| Images { old, new }),
            Action::CheckVacant if !self.existed && now.is_none() => {
                Some(Images { old: self.first.new, new: none })
            }
            Action::Insert if !self.existed || self.was_deleted => now.map(|new| Images { old: none, new }),
            _ => None,
        }
    }

    /// Takes in the row's next change, unless its old values are not known to be the row's, or the target would
    /// never see a unique value that the row has been given.
    fn absorb(&mut self, entry: &Entry<'a>, has_new_value: bool) -> bool {
        let (Images { old, new }, columns) = (entry.rows, entry.route.table.columns.len());
        let table = &entry.route.table;
        // Of a row that comes and goes, only the key is checked.
        let is_unchecked = || self.existed && !self.was_deleted || secondary_keys(table).next().is_some();
        if self.has_new_value
            && (entry.op == Op::Update && has_new_value || entry.op == Op::Delete && is_unchecked())
        {
            return false;
        }
        match (self.now.as_deref().map(Row::new), entry.op) {
            (None, Op::Insert) => self.now = Some(Cow::Borrowed(new.as_bytes())),
            (Some(now), Op::Delete) if old.is_within(now, columns) => {
                (self.now, self.was_deleted) = (None, true)
            }
            (Some(now), Op::Update) if old.is_within(now, columns) => {
                let has_all =
                    new.beside(now, columns).all(|(new, now)| new.is_present() || !now.is_present());
                let mut merged = Cow::Borrowed(new.as_bytes());
                if !has_all {
                    merged = Cow::Owned(Vec::new());
                    new.overlay(now, columns, merged.to_mut());
                }
                self.now = Some(merged);
            }
            _ => return false,
        }
        self.has_new_value |= has_new_value;
        true
    }
}

/// A column of a unique key whose value an update changes. It could collide with another row's.
struct Move {
    column: usize,
    /// In lower case, as many keys compare them. Where that is not enough, the target refuses the set.
    freed: Option<Vec<u8>>,
    taken: Option<Vec<u8>>,
}

impl Move {
    /// Under a key of several columns, any value may be what another row has just given up.
    fn keeps_order(&self, table: &TargetTable) -> bool {
        let is_shared = |key: &Vec<usize>| key.len() > 1 && key.contains(&self.column);
        table.key.contains(&self.column) || table.unique_keys.iter().any(is_shared)
    }
}

fn unique_moves(table: &TargetTable, rows: Images<'_>) -> Vec<Move> {
    let unique = || table.unique_keys.iter().flatten();
    let reach = unique().max().map_or(0, |last| last + 1);
    let pairs = rows.old.beside(rows.new, reach).enumerate();
    let moved = pairs
        .filter(|(column, (old, new))| old.or(*new) != new.or(*old) && unique().any(|own| own == column));
    let describe = |(column, (old, new)): (usize, (Value<'_>, Value<'_>))| {
        let [freed, taken] = [old, new].map(|value| value.bytes().map(<[u8]>::to_ascii_lowercase));
        Move { column, freed, taken }
    };
    moved.map(describe).collect()
}

fn secondary_keys(table: &TargetTable) -> impl Iterator<Item = &Vec<usize>> {
    let is_own =
        |key: &[usize]| key.len() == table.key.len() && key.iter().all(|column| table.key.contains(column));
    table.unique_keys.iter().filter(move |key| !is_own(key))
}

/// A hash of what the row has in each secondary unique key, unless that is NULL or unknown.
fn unique_values(table: &TargetTable, row: Row<'_>) -> impl Iterator<Item = u64> {
    secondary_keys(table).enumerate().filter_map(move |(number, key)| {
        let mut hasher = FixedState::with_seed(number as u64).build_hasher();
        for column in key {
            row.values(column + 1).last()?.bytes()?.hash(&mut hasher);
        }
        Some(hasher.finish())
    })
}

/// The columns with a large value that an update leaves as it is. A step writes each column that any of its rows
/// changes, and the target would store such a value anew.
#[inline]
fn large_and_kept(Images { old, new }: Images<'_>, columns: usize) -> impl Iterator<Item = usize> {
    let reach = if old.as_bytes().len().min(new.as_bytes().len()) >= LARGE_BYTES { columns } else { 0 };
    let is_kept =
        |old: Value<'_>, new| old.bytes().is_some_and(|bytes| bytes.len() >= LARGE_BYTES) && old == new;
    old.beside(new, reach)
        .enumerate()
        .filter(move |(_, (old, new))| is_kept(*old, *new))
        .map(|(column, _)| column)
}

fn send_steps(
    execute: &mut Execute<'_>,
    table: &TargetTable,
    changes: &[(Action, Images<'_>)],
    is_set: bool,
) -> Result<()> {
    let columns = table.columns.len();
    // Most rows lack nothing, and to know that of each spares a second walk over it.
    let is_whole = |row: Row<'_>| row.values(columns).all(Value::is_present);
    let changes = Vec::from_iter(
        changes.iter().map(|(action, rows)| (*action, *rows, [rows.old, rows.new].map(is_whole))),
    );
    let same_step = |(action, a, whole): &(Action, Images<'_>, [bool; 2]),
                     (next, b, also): &(Action, Images<'_>, [bool; 2])| {
        // A column-specific trigger must see the columns that its own row changed.
        let may_share = is_set
            || !(table.is_watched && *action == Action::Update)
                && table.has_key(a.old) == table.has_key(b.old);
        action == next
            && may_share
            && large_and_kept(*a, columns).eq(large_and_kept(*b, columns))
            && whole == also
            && (whole[0] || a.old.has_columns_of(b.old, columns))
            && (whole[1] || a.new.has_columns_of(b.new, columns))
    };
    for step in changes.chunk_by(same_step) {
        let rows: Vec<Images<'_>> = step.iter().map(|(_, rows, _)| *rows).collect();
        execute(&Step { table, action: step[0].0, rows: &rows, is_set })?;
    }
    Ok(())
}
