//! What capture knows as it reads a group's events: the schema, and the tables that the log has described.

use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::super::NAME;
use super::super::binlog::{Query, TableMap, kind};
use super::super::fields::Fields;
use super::super::schema::{Entry, Release, Schema, is_users};
use super::marks::{Marks, Own};
use super::shape::Shape;
use super::{History, cascade, rows};
use crate::engine::{Database, Sink};
use crate::home::log;
use crate::lcr::schema::SchemaChange;
use crate::lcr::{Change, Definition, Message, Op, Position, Reference, Table, TableName};
use crate::rules::Selection;

/// Where a group's changes go.
pub struct Output<'a, 'b> {
    pub sink: &'a mut Sink<'b>,
    /// The last one's.
    pub position: &'a mut Position,
    pub marks: &'a mut Marks,
}

impl Output<'_, '_> {
    #[inline]
    fn step(&mut self) -> Result<Position> {
        self.position.index =
            self.position.index.checked_add(1).context("a transaction has over 4 billion changes")?;
        Ok(*self.position)
    }

    #[inline]
    pub fn change(&mut self, op: Op, table: &Arc<Table>, old: &[u8], new: &[u8]) -> Result<()> {
        let position = self.step()?;
        self.marks.pass(Change::new(position, op, table, old, new), self.sink)
    }

    fn enqueue(&mut self, message: Message<'_>) -> Result<()> {
        let position = self.step()?;
        self.marks.pass(message.record(position, &mut Vec::new()), self.sink)
    }

    pub fn describe(&mut self, change: SchemaChange) -> Result<()> {
        if change.is_empty() {
            return Ok(());
        }
        let position = self.step()?;
        let (change, mut row) = (SchemaChange { engine: NAME.into(), ..change }, Vec::new());
        let record = change.record(position, &mut row)?;
        self.marks.pass(record, self.sink)
    }
}

/// Gives an unchanged definition the identity that it had.
#[derive(Default)]
pub struct Definitions(HashMap<TableName, Vec<Arc<Table>>>);

impl Definitions {
    pub fn share(&mut self, definition: Definition) -> Arc<Table> {
        let known = self.0.entry(definition.name.clone()).or_default();
        if let Some(table) = known.iter().find(|table| ****table == definition) {
            return table.clone();
        }
        known.retain(|table| table.cascade.is_some() || definition.cascade.is_some());
        known.push(Table::new(definition));
        known[known.len() - 1].clone()
    }
}

pub struct Translator {
    pub history: History,
    pub schema: Schema,
    pub selection: Selection,
    /// Who can be asked what a table is like now. Without one, the schema may lack tables.
    pub server: Option<Database>,
    pub definitions: Definitions,
    references: Vec<Reference>,
    /// By the bytes of the log's description, and by the number that it was last given.
    shapes: HashMap<Vec<u8>, Arc<Shape>>,
    numbered: HashMap<u64, Arc<Shape>>,
    buffers: rows::Buffers,
    has_changed: bool,
    has_warned_of_metadata: bool,
}

impl Translator {
    pub fn new(
        mut history: History,
        point: u128,
        selection: &Selection,
        server: Option<Database>,
    ) -> Result<Self> {
        let schema = history.go_back_to(point)?;
        Ok(Self {
            history,
            references: cascade::references(&schema),
            schema,
            selection: selection.clone(),
            server,
            definitions: Definitions::default(),
            shapes: HashMap::default(),
            numbered: HashMap::default(),
            buffers: rows::Buffers::default(),
            has_changed: false,
            has_warned_of_metadata: false,
        })
    }

    pub fn selects(&self, name: &TableName) -> bool {
        is_users(name) && self.selection.takes(name)
    }

    pub fn takes(&self, name: &TableName) -> bool {
        self.selects(name) && !self.schema.has("SEQUENCE", name)
    }

    /// A table that is not captured may still cascade to one that is.
    pub fn wants(&self, name: &TableName) -> bool {
        self.takes(name)
            || Own::named(name).is_some()
            || Reference::below(name, &self.references).iter().any(|reference| self.takes(&reference.child))
    }

    /// Whether the schema has changed since this was last asked.
    pub fn take_has_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn reload_all(&self, output: &mut Output<'_, '_>) -> Result<()> {
        let reloads =
            self.schema.tables().map(|(name, _)| name.clone()).filter(|name| self.takes(name)).collect();
        output.describe(SchemaChange { reloads, ..SchemaChange::default() })
    }

    /// Stores what has been done to the schema, and returns it as a change.
    pub fn settle(&mut self, point: u128) -> Result<SchemaChange> {
        let edits = self.schema.settle();
        if !edits.is_empty() {
            self.history.record(point, &edits).context("cannot write the capture's history")?;
            let refers = |entry: &Entry| matches!(entry, Entry::Table(table) if table.keys.iter().any(|key| key.references.is_some()));
            if edits.iter().any(|(_, before, after)| before.iter().chain(after).any(refers)) {
                self.references = cascade::references(&self.schema);
            }
            self.has_changed = true;
            self.shapes.clear();
        }
        Ok(SchemaChange { differences: self.schema.differences(&edits), ..SchemaChange::default() })
    }

    #[inline]
    pub fn event(
        &mut self,
        kind: u8,
        body: &[u8],
        release: Release,
        output: &mut Output<'_, '_>,
    ) -> Result<()> {
        if !matches!(kind, kind::DELETE | kind::OLD_DELETE) {
            self.buffers.deferred.send(output)?;
        }
        match kind {
            kind::QUERY | kind::PRIVATE_QUERY | kind::LOAD_QUERY => {
                self.statement(&Query::read(kind, body)?, release, output)
            }
            kind::ANNOTATION => {
                self.buffers.replaced = (!body.is_empty()).then(|| TableMap::name(body)).transpose()?;
                Ok(())
            }
            kind::TABLE_MAP => {
                let shape = match self.shapes.get(&body[6..]) {
                    Some(shape) => shape.clone(),
                    None => {
                        let name = TableMap::name(TableMap::head(body)?.1)?;
                        if let Some(own) = Own::named(&name) {
                            return Fields(body).number(6).map(|number| output.marks.describe(number, own));
                        }
                        let shape =
                            TableMap::read(body, release.is_mariadb).and_then(|map| self.shape(&map, output));
                        let shape = Arc::new(shape.with_context(|| format!("cannot capture {name}"))?);
                        self.shapes.entry(body[6..].to_vec()).or_insert(shape).clone()
                    }
                };
                let number = Fields(body).number(6)?;
                // A server numbers a table anew each time that it opens it, which a huge transaction may do without end.
                if self.numbered.insert(number, shape.clone()).is_none() {
                    self.numbered.retain(|other, known| {
                        other.abs_diff(number) < 1 << 16 || !Arc::ptr_eq(known, &shape)
                    });
                }
                Ok(())
            }
            _ => {
                if let Some(messages) = output.marks.take(kind, body, output.sink)? {
                    return messages.into_iter().try_for_each(|(queue, priority, payload)| {
                        output.enqueue(Message { queue: &queue, priority, payload })
                    });
                }
                let shape = self
                    .numbered
                    .get(&Fields(body).number(6)?)
                    .context("the log has rows of a table that it has not described")?;
                rows::translate(kind, body, shape, &mut self.buffers, output)
                    .with_context(|| format!("cannot capture a row of {}", shape.table.name))
            }
        }
    }

    #[inline]
    pub fn end_group(&mut self, output: &mut Output<'_, '_>) -> Result<()> {
        self.buffers.replaced = None;
        // Each group describes its own tables.
        self.numbered.clear();
        self.buffers.deferred.send(output)?;
        output.marks.end_group(output.sink)
    }

    /// Where the log contradicts the schema, the log is right.
    fn shape(&mut self, map: &TableMap, output: &mut Output<'_, '_>) -> Result<Shape> {
        let (name, is_known) = (&map.name, self.schema.table(&map.name).is_some());
        if map.columns.is_none() && !std::mem::replace(&mut self.has_warned_of_metadata, true) {
            log::event(
                log::ATTENTION,
                "The log does not name its columns. Run: SET GLOBAL binlog_row_metadata = FULL; and put that in the server's option file.",
            );
        }
        if let Some(corrected) = super::shape::correction(self.schema.table(name), map)? {
            self.schema.correct(name, corrected);
            let change = self.settle(output.position.point)?;
            if is_known || self.server.is_some() {
                log::event(
                    log::ATTENTION,
                    format_args!(
                        "{name} has changed in a way that was not in the log, or not understood; it is loaded again."
                    ),
                );
                output.describe(SchemaChange { reloads: vec![name.clone()], ..change })?;
            }
        }
        let table = self.schema.table(name).context("it is not a user's table")?;
        let (definition, mut cascades) = (self.definitions.share(table.definition(name)), Vec::new());
        for reference in self.references.iter().filter(|reference| reference.parent == *name) {
            let takes = |name: &TableName| self.selection.takes(name);
            cascades.extend(cascade::Cascade::new(
                reference,
                &definition,
                &self.references,
                takes,
                &mut self.definitions,
            ));
        }
        Shape::new(table, map, definition, self.takes(name), cascades)
    }
}
