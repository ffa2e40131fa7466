//! Turns the messages of committed transactions into LCRs.
//!
//! A change's position is its transaction's commit LSN and its number among the transaction's
//! messages. An idle mark at an LSN says that every commit before it was seen.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::capture::TAG_PREFIX;
use super::catalog::{BARRIER_PREFIX, QUEUE_PREFIX};
use super::pgoutput::{self, Message, Old, Tuple};
use super::relations::{Entry, Relations};
use super::resume::{Replay, Seen, Token};
use super::stamps::{ANNOUNCEMENT_PREFIX, STAMP_PREFIX, Versioned};
use super::{Lsn, schema};
use crate::engine::stamper::Stamper;
use crate::engine::{CaptureSpec, Database, Sink};
use crate::home::log;
use crate::lcr::{
    Change, Lcr, MAX_TAG_BYTES, Op, Position, REPLICATED, Row, Table, TableName, Time, Transaction, Value,
};

/// A transaction sent this long after its commit is part of a backlog.
const BACKLOG_AGE_US: i64 = 250_000;

struct Open {
    epoch: u16,
    seen: Seen,
    transaction: Transaction,
    /// How many changes the server has sent, whether or not they were passed on.
    changes: u32,
    is_repeat: bool,
    has_begun: bool,
    /// For the changes from here on.
    tag: String,
}

pub struct Decoder {
    epoch: u16,
    relations: Relations,
    versioned: Versioned,
    stamper: Stamper,
    pub replay: Replay,
    /// How far the stream has come.
    token: Token,
    open: Option<Open>,
    pub is_behind: bool,
    old: Vec<u8>,
    new: Vec<u8>,
}

impl Open {
    fn begin(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        if self.is_repeat || std::mem::replace(&mut self.has_begun, true) {
            return Ok(());
        }
        sink(&Lcr::Begin(self.transaction))
    }

    fn count(&mut self) -> Result<()> {
        self.changes = self
            .changes
            .checked_add(1)
            .filter(|count| *count < u32::MAX)
            .context("a transaction has over 4 billion changes")?;
        Ok(())
    }

    /// Passes on the change that was last counted, once it has the stamps of `rows`.
    fn emit(
        &mut self,
        change: Change<'_>,
        rows: &[Vec<u8>],
        stamper: &mut Stamper,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        if self.is_repeat {
            return Ok(());
        }
        self.begin(sink)?;
        let position = Position::new(self.epoch, self.seen.commit.0, self.changes);
        stamper.push(&Change { position, tag: &self.tag, ..change }, rows, sink)
    }
}

/// Its position is still to come.
fn change<'a>(op: Op, table: &'a Arc<Table>, old: &'a [u8], new: &'a [u8]) -> Change<'a> {
    Change::new(Position::default(), op, table, old, new)
}

const KEPT_ROW_BYTES: usize = 4 << 20;
const OUTSIDE: &str = "the server sent a change outside a transaction";

impl Decoder {
    /// `confirmed` is the slot's position, at which the stream starts.
    pub fn new(
        database: &Database,
        spec: &CaptureSpec<'_>,
        relations: Relations,
        versioned: Versioned,
        confirmed: Lsn,
    ) -> Result<Self> {
        let resume = Token::of(spec.resume)?;
        Ok(Self {
            epoch: spec.resume.position.epoch,
            relations,
            versioned,
            stamper: Stamper::new(database.home.path("dirtmp")),
            replay: Replay::new(resume, confirmed),
            token: resume,
            open: None,
            is_behind: false,
            old: Vec::new(),
            new: Vec::new(),
        })
    }

    /// Every transaction that committed before this was seen.
    pub fn position(&self) -> Lsn {
        self.token.next
    }

    pub fn is_in_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// The server has read its log as far as `lsn`.
    pub fn keepalive(&mut self, lsn: Lsn, sent: Time, sink: &mut Sink<'_>) -> Result<()> {
        // Inside a transaction the position may be past its commit, which is still to come.
        if self.open.is_some() {
            return Ok(());
        }
        self.replay.reach(lsn)?;
        self.idle(lsn, sent, sink)
    }

    /// Gives back what a large value has taken.
    pub fn tidy(&mut self) {
        for row in [&mut self.old, &mut self.new] {
            row.clear();
            row.shrink_to(KEPT_ROW_BYTES);
        }
    }

    fn idle(&mut self, lsn: Lsn, time: Time, sink: &mut Sink<'_>) -> Result<()> {
        if lsn <= self.token.next {
            return Ok(());
        }
        self.token.next = lsn;
        self.token.encode(lsn, &mut self.new);
        sink(&Lcr::Idle { position: Position::new(self.epoch, lsn.0, 0), token: &self.new, time })
    }

    pub fn message(&mut self, message: Message<'_>, lsn: Lsn, sent: Time, sink: &mut Sink<'_>) -> Result<()> {
        match message {
            Message::Begin { commit, time, xid } => {
                ensure!(self.open.is_none(), "the server began a transaction inside another");
                self.replay.reach(commit)?;
                self.relations.commit = commit;
                self.is_behind = sent.0.saturating_sub(time.0) > BACKLOG_AGE_US;
                self.open = Some(Open {
                    epoch: self.epoch,
                    seen: Seen::new(commit, xid, time),
                    transaction: Transaction { id: xid.into(), commit_time: time },
                    changes: 0,
                    is_repeat: commit < self.token.next,
                    has_begun: false,
                    tag: String::new(),
                });
            }
            Message::Commit { end } => self.commit(end, sink)?,
            Message::Row { relation, old, new } => self.row(relation, old, new, lsn, sink)?,
            Message::Truncate { relations } => {
                let open = self.open.as_mut().context(OUTSIDE)?;
                for table in self.relations.truncated(&relations, lsn)? {
                    open.count()?;
                    open.emit(change(Op::Truncate, &table, &[], &[]), &[], &mut self.stamper, sink)?;
                }
            }
            Message::Relation { oid, schema, name, columns } => {
                self.relations.define(oid, TableName::new(schema, name), &columns)?
            }
            Message::Type { oid, schema, name } => self.relations.define_type(oid, schema, name),
            Message::Logical { prefix: TAG_PREFIX, content } => {
                let tag = String::from_utf8_lossy(&content[..content.len().min(MAX_TAG_BYTES)]);
                self.open.iter_mut().for_each(|open| open.tag = tag.to_string());
            }
            Message::Logical { prefix: STAMP_PREFIX, content } => {
                let found = self.versioned.read(content, |oid| self.relations.table(oid));
                found.map_or(Ok(()), |(row, stamp)| self.stamper.stamp(row, stamp, sink))?
            }
            Message::Logical { prefix: ANNOUNCEMENT_PREFIX, content } => self.versioned.announce(content),
            Message::Logical { prefix: BARRIER_PREFIX, .. } => {
                self.open.as_mut().map_or(Ok(()), |open| open.begin(sink))?
            }
            Message::Logical { prefix, content } => prefix
                .strip_prefix(QUEUE_PREFIX)
                .map_or(Ok(()), |address| self.enqueue(address, content, sink))?,
            Message::Origin => {}
            Message::StreamStart { .. }
            | Message::StreamStop
            | Message::StreamCommit { .. }
            | Message::StreamAbort { .. } => {
                bail!("the server sent a part of a transaction in progress out of turn")
            }
        }
        Ok(())
    }

    /// The server has checked nothing, and capture cannot refuse it now; so a queue's name may be any.
    fn enqueue(&mut self, address: &str, payload: &[u8], sink: &mut Sink<'_>) -> Result<()> {
        let Some(open) = &mut self.open else {
            let advice = "it was not transactional. Give pg_logical_emit_message true as its first argument";
            log::event(
                log::ATTENTION,
                format_args!("A message for {address:.64} is not captured, since {advice}."),
            );
            return Ok(());
        };
        let split = address
            .rsplit_once(':')
            .and_then(|(queue, priority)| Some((queue, priority.trim().parse().ok()?)));
        let (queue, priority) = split.unwrap_or((address, crate::lcr::Message::DEFAULT_PRIORITY));
        open.count()?;
        let record =
            crate::lcr::Message { queue, priority, payload }.record(Position::default(), &mut self.new);
        open.emit(record, &[], &mut self.stamper, sink)
    }

    fn commit(&mut self, end: Lsn, sink: &mut Sink<'_>) -> Result<()> {
        let open = self.open.take().context(OUTSIDE)?;
        self.stamper.finish(sink)?;
        ensure!(end > open.seen.commit, "the server sent a commit that ends before it begins");
        let seen = (open.changes > 0).then_some(open.seen);
        if open.is_repeat {
            seen.map_or(Ok(()), |seen| self.replay.repeat(seen))?;
            return self.replay.reach(end);
        }
        self.token.last = seen.or(self.token.last);
        if !open.has_begun {
            return self.idle(end, open.transaction.commit_time, sink);
        }
        // The next commit may lie exactly at `end`, so the position is the commit's own LSN and
        // only the token names the end.
        self.token.next = end;
        self.token.encode(open.seen.commit, &mut self.new);
        sink(&Lcr::Commit {
            position: Position::new(self.epoch, open.seen.commit.0, open.changes + 1),
            token: &self.new,
        })
    }

    fn row(
        &mut self,
        oid: u32,
        old: Option<Old<'_>>,
        new: Option<Tuple<'_>>,
        lsn: Lsn,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let open = self.open.as_mut().context(OUTSIDE)?;
        open.count()?;
        self.old.clear();
        self.new.clear();
        if self.relations.is_journal(oid) {
            let (None, Some(entry)) = (old, new) else { return Ok(()) };
            let change = match self.relations.journal(entry, !open.is_repeat)? {
                Entry::Joining(table) => change(Op::Create, table, &[], &[]),
                Entry::Row(table, literal) => {
                    pgoutput::pack_row_literal(literal, table.columns.len(), &mut self.new);
                    change(Op::Insert, table, &[], &self.new)
                }
                Entry::Ddl(json) => schema::change(json)?.record(Position::default(), &mut self.new)?,
                Entry::Other => return Ok(()),
            };
            return open.emit(change, &[], &mut self.stamper, sink);
        }
        let relation = self.relations.at(oid, lsn)?;
        let before = match old {
            Some(Old::Full(tuple) | Old::Key(tuple)) => Some(tuple),
            Some(Old::Unsent) => new,
            None => None,
        };
        if let Some(tuple) = before {
            relation.check(tuple)?;
            if let Some(Old::Full(_)) = old {
                tuple.append_to(&mut self.old);
            } else {
                for (value, is_identity) in tuple.values().zip(&relation.identity) {
                    if *is_identity { value } else { Value::Absent }.append_to(&mut self.old);
                }
            }
        }
        if let Some(tuple) = new {
            relation.check(tuple)?;
            if tuple.is_whole {
                tuple.append_to(&mut self.new);
            } else {
                // A large value that the update left alone is not sent, but the old row may have it.
                for (value, before) in tuple.values().zip(Row::new(&self.old).values(tuple.columns)) {
                    value.or(before).append_to(&mut self.new);
                }
            }
        }
        let op = match (old, new) {
            (None, _) => Op::Insert,
            (_, None) => Op::Delete,
            _ => Op::Update,
        };
        let change = change(op, &relation.table, &self.old, &self.new);
        let rows =
            if open.tag.starts_with(REPLICATED) { Vec::new() } else { self.versioned.rows_of(oid, &change) };
        open.emit(change, &rows, &mut self.stamper, sink)
    }
}
