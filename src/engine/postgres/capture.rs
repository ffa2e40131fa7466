//! Reads a capture's changes from the replication stream, and before that through SQL if it has a backlog.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use postgres_protocol::message::frontend;

use super::catchup::{self, Catchup, Sequel};
use super::config::Config;
use super::connection::{Connection, ERROR, NOTICE, server_error};
use super::decoder::Decoder;
use super::hold::Hold;
use super::login::{self, Mode};
use super::pgoutput::{self, Fields};
use super::publication::Publication;
use super::relations::Relations;
use super::resume::{Token, diverged};
use super::slot_copy::Reply;
use super::sorter::{Sorter, UNSTREAMED_BEFORE};
use super::stamps::Versioned;
use super::standby::{self, Standby};
use super::streamed::Streamed;
use super::watch::{Heartbeat, Servers, Surveyor};
use super::{Lsn, catalog, slot, timeline};
use crate::engine::source::{START_AFRESH, warn_of_gaps};
use crate::engine::{Capture, CaptureSpec, Database, Fault, FaultKind, Sink};
use crate::home::log;
use crate::lcr::Time;
use crate::metrics::meter;
use crate::metrics::stages::{SourceLog, State};
use crate::metrics::transactions::{InProgress, Outcome};
use crate::trail::Safe;

pub const TAG_PREFIX: &str = "redotrail.tag";

const COPY_BOTH: u8 = b'W';
const COPY_DATA: u8 = b'd';
const PARAMETER_STATUS: u8 = b'S';
/// The code of the warning by which PostgreSQL 18 says that it skips a missing publication.
const PUBLICATION_SKIPPED: &str = "55000";
/// A warning with that code which names this setting says only that a standby is awaited.
const STANDBY_AWAITED: &str = "synchronized_standby_slots";

/// The walsender sends each message by itself. On a backlog, letting them gather in the socket
/// spares it waking us for each, which otherwise costs more than decoding does.
const BACKLOG_PAUSE: Duration = Duration::from_millis(20);
/// After a read this large the socket is not what holds the walsender back.
const FULL_READ_BYTES: usize = 100 << 10;
/// The walsender must read through the log that is being caught up with, which costs the source as much again. A short
/// catch-up is done first. A longer one needs the stream beside it, for its acknowledgements.
const HEAD_START: Duration = Duration::from_secs(3);

pub struct Stream {
    connection: Connection,
    /// While there is one, the stream is not read. That begins at the goal.
    catchup: Option<Catchup>,
    may_catch_up: bool,
    id: String,
    opened: Instant,
    /// `None` until the stream is started.
    heartbeat: Option<Heartbeat>,
    surveyor: Surveyor,
    sorter: Sorter,
    /// If streaming is off, the position that must be acknowledged before it is on again.
    unstreamed_before: Option<Lsn>,
    acknowledged: Lsn,
    /// A server that waits for a standby says so again and again.
    last_warning: String,
}

impl Stream {
    pub fn open(database: &Database, spec: &CaptureSpec<'_>) -> Result<Self> {
        let (capture, resume) = (spec.registration, Token::of(spec.resume)?);
        let id = &capture.id;
        // First, so that its promotion is reported even if the primary is gone.
        let mut standby = Standby::open(database)?;
        standby.as_mut().map(Standby::check_not_promoted).transpose()?;
        let (mut connection, greeting) = login::open(database, Mode::Replication)?;
        standby::check_is_primary(database, &greeting)?;
        let (identity, log_end) = slot::identify(&mut connection)?;
        ensure!(
            identity == capture.source.identity,
            "this is not the database that the extract was added on ({}, system {}). Correct the connection; if the source \
             was replaced, see \"Starting afresh\" in the manual",
            capture.source.database,
            capture.source.identity
        );
        let downstream =
            standby.as_mut().map(|standby| standby.check_follows(&mut connection)).transpose()?;
        let (primary, place) = (catalog::connect(database)?.0, Config::of(database)?.place());
        let mut servers = Servers { primary, place, standby, hold: Hold::default() };
        let before = servers.slot_state(id)?;
        if log_end < resume.next {
            return Err(diverged(format!(
                "its log ends at {log_end}, but {} was already captured",
                resume.next
            )));
        }
        timeline::check_loads(&database.home, id, &mut connection)?;
        let (mut connection, sql) = (downstream.unwrap_or(connection), &mut servers.primary);
        if let Some(standby) = &mut servers.standby {
            standby.check_has_reached(resume.next)?;
            standby.warnings(sql, id)?.iter().for_each(|warning| log::event(log::ATTENTION, warning));
        } else if before.lacks_failover {
            slot::enable_failover(&mut connection, id)?;
        }
        let mut publication = Publication { connection: sql, id };
        publication.survey(&capture.seal)?;
        for name in publication.select(spec.selection, &capture.seal)? {
            log::event(
                log::ATTENTION,
                format_args!("{name} is new to the rules: its changes are captured from now on."),
            );
        }
        warn_of_gaps(spec.selection, &catalog::tables(sql)?);
        let relations = Relations::load(sql, id, spec.selection.wants_ddl)?;

        let unstreamed_before =
            Some(Lsn(UNSTREAMED_BEFORE.load(Ordering::Relaxed))).filter(|lsn| before.confirmed < *lsn);
        let (streams, may_catch_up) = (unstreamed_before.is_none(), spec.transactions.catches_up);
        let catchup = (may_catch_up && before.confirmed <= resume.next)
            .then(|| Catchup::open(database, id, &before, resume.next, streams))
            .flatten();
        let (slot, heartbeat) = match catchup {
            Some(_) => (before, None),
            None => {
                let heartbeat = start_replication(&mut connection, id, Lsn(0), streams)?;
                // Read while we hold the slot, so that nobody can move it between the check and the stream.
                (servers.slot_state(id)?, Some(heartbeat))
            }
        };
        check_not_passed(id, slot.confirmed, resume.next)?;
        let versioned = Versioned::load(&mut servers.primary)?;
        let sorter = Sorter {
            database: database.clone(),
            decoder: Decoder::new(database, spec, relations, versioned, slot.confirmed)?,
            streamed: Streamed::new(database.home.path("dirtmp"), spec.transactions.spill_changes),
            committed: None,
            must_reopen: false,
        };
        Ok(Self {
            connection,
            catchup,
            may_catch_up,
            id: id.clone(),
            opened: Instant::now(),
            heartbeat,
            surveyor: Surveyor::start(
                servers,
                capture.clone(),
                slot.details,
                spec.transactions.check_interval,
            ),
            sorter,
            unstreamed_before,
            acknowledged: Lsn::default(),
            last_warning: String::new(),
        })
    }

    /// Starts the stream at the goal of the catch-up, unless it is running.
    fn start_at(&mut self, goal: Lsn) -> Result<()> {
        if self.heartbeat.is_none() {
            let heartbeat =
                start_replication(&mut self.connection, &self.id, goal, self.unstreamed_before.is_none())?;
            let confirmed = slot::confirmed(&mut catalog::connect(&self.sorter.database)?.0, &self.id)?;
            check_not_passed(&self.id, confirmed, self.sorter.decoder.position())?;
            heartbeat.report(self.acknowledged);
            self.heartbeat = Some(heartbeat);
        }
        Ok(())
    }

    /// Hands over the whole messages that have arrived, up to the commit of a streamed transaction.
    fn drain(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        self.drain_catchup(sink)?;
        while self.sorter.takes_more()
            && self.catchup.is_none()
            && let Some((tag, body)) = self.connection.buffered()?
        {
            match tag {
                COPY_DATA => {
                    if self.sorter.copy_data(Fields(body), sink)? {
                        self.heartbeat.iter().for_each(Heartbeat::reply);
                    }
                    self.sorter.must_reopen |= self.is_left_behind();
                }
                ERROR => return Err(server_error(body)),
                NOTICE => heed(&server_error(body), &mut self.last_warning)?,
                PARAMETER_STATUS => {}
                _ => return Err(Fault::error(FaultKind::Disconnected, "the server ended the stream")),
            }
        }
        Ok(())
    }

    fn drain_catchup(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        while self.sorter.takes_more()
            && let Some(catchup) = &mut self.catchup
            && let Some(reply) = catchup.copy.next()?
        {
            match reply {
                Reply::Message(lsn, mut fields) => {
                    self.sorter.message(fields.u8()?, fields, lsn, Time::default(), sink)?
                }
                Reply::Warning(warning) => heed(&warning, &mut self.last_warning)?,
                Reply::End => {
                    let (goal, sequel) = (catchup.goal, catchup.go_on(!self.sorter.streamed.is_empty())?);
                    self.sorter.streamed.forget();
                    match sequel {
                        Sequel::Call => {}
                        Sequel::Reached => {
                            self.catchup = None;
                            self.start_at(goal)?;
                        }
                        Sequel::GivenUp => self.sorter.must_reopen = true,
                    }
                }
                Reply::Failed(error) => {
                    catchup::give_up(format_args!("the server says: {error}"));
                    self.sorter.must_reopen = true;
                }
                Reply::Other => {}
            }
        }
        Ok(())
    }

    /// Whether the stream has fallen so far behind that it had better be opened anew, to catch up. It is asked after each
    /// message, since a read of a full socket seldom ends between transactions.
    fn is_left_behind(&self) -> bool {
        let Sorter { decoder, streamed, .. } = &self.sorter;
        self.may_catch_up
            && decoder.is_behind
            && !decoder.is_in_transaction()
            && streamed.is_empty()
            && self
                .surveyor
                .take_backlog()
                .is_some_and(|backlog| backlog.is_worth_reopening_at(decoder.position()))
    }
}

fn check_not_passed(id: &str, confirmed: Lsn, ours: Lsn) -> Result<()> {
    ensure!(
        confirmed <= ours,
        "the replication slot {id} is at {confirmed}, past our position {ours}: it was recreated, advanced or read by \
         another client, or trail files were lost. {START_AFRESH}"
    );
    Ok(())
}

fn heed(warning: &anyhow::Error, last: &mut String) -> Result<()> {
    let text = warning.to_string();
    if Fault::has_code(warning, PUBLICATION_SKIPPED) && !text.contains(STANDBY_AWAITED) {
        bail!("the server warns: {warning}. {START_AFRESH}");
    }
    if std::mem::replace(last, text) != *last {
        log::event(log::ATTENTION, format_args!("The source warns: {warning}"));
    }
    Ok(())
}

/// From 0, the stream starts at the slot's own position, as `Replay` needs.
fn start_replication(connection: &mut Connection, id: &str, from: Lsn, streams: bool) -> Result<Heartbeat> {
    let options = pgoutput::options(id, streams).map(|(name, value)| format!("{name} '{value}'")).join(", ");
    frontend::query(
        &format!("START_REPLICATION SLOT \"{id}\" LOGICAL {from} ({options})"),
        &mut connection.output,
    )?;
    connection.flush()?;
    loop {
        match connection.message()? {
            (COPY_BOTH, _) => return Ok(Heartbeat::start(connection.sender())),
            (ERROR, body) => return Err(server_error(body)),
            _ => {}
        }
    }
}

impl Capture for Stream {
    fn pump(&mut self, sink: &mut Sink<'_>, patience: Duration) -> Result<bool> {
        self.surveyor.check()?;
        self.sorter.decoder.tidy();
        if let Some(Catchup { asked, goal, .. }) = &mut self.catchup {
            *asked = Instant::now();
            let due = Some(*goal).filter(|_| self.opened.elapsed() >= HEAD_START);
            due.map_or(Ok(()), |goal| self.start_at(goal))?;
        }
        if self.sorter.committed.is_some() {
            self.connection.tidy();
            return self.sorter.replay(sink).map(|()| true);
        }
        self.drain(sink)?;
        if !self.sorter.takes_more() {
            return Ok(true);
        }
        let is_catching_up = self.catchup.is_some();
        let connection =
            self.catchup.as_mut().map_or(&mut self.connection, |catchup| &mut catchup.copy.connection);
        if !patience.is_zero() {
            connection.wait_readable(patience)?;
        }
        let received = connection.receive()?;
        self.drain(sink)?;
        let is_behind = self.sorter.decoder.is_behind || self.sorter.streamed.is_in_block();
        if is_behind
            && !is_catching_up
            && self.sorter.takes_more()
            && (1..FULL_READ_BYTES).contains(&received)
        {
            meter::sleep(State::Source, BACKLOG_PAUSE);
        }
        Ok(received > 0)
    }

    fn acknowledge(&mut self, safe: &Safe) {
        if let (true, Ok(token)) = (self.sorter.decoder.replay.is_over(), Token::of(safe.mark())) {
            self.heartbeat.iter().for_each(|heartbeat| heartbeat.report(token.next));
            self.acknowledged = token.next;
        }
    }

    fn details(&self) -> Vec<(String, String)> {
        let catchup = self
            .catchup
            .as_ref()
            .map(|catchup| ("Catching Up".into(), format!("through SQL, to {}", catchup.goal)));
        self.surveyor.details().into_iter().chain(catchup).collect()
    }

    fn in_progress(&self) -> InProgress {
        let Sorter { streamed, committed, .. } = &self.sorter;
        let mut held = streamed.list();
        held.extend(committed.iter().map(|committed| committed.held.describe()));
        let mut known = self.surveyor.census.take(|id| held.iter().any(|held| held.id == id));
        for held in held {
            match known.now.open.iter_mut().find(|listed| listed.id == held.id) {
                Some(listed) => (listed.changes, listed.spilled_bytes) = (held.changes, held.spilled_bytes),
                None => known.now.open.push(held),
            }
        }
        known.ended.extend(streamed.take_aborted().into_iter().map(|aborted| (aborted, Outcome::RolledBack)));
        known
    }

    fn level(&mut self) -> Option<Time> {
        self.surveyor.level_at(self.sorter.decoder.position())
    }

    fn source_log(&self) -> SourceLog {
        self.surveyor.source_log()
    }

    fn has_backlog(&self) -> bool {
        self.catchup.is_some()
    }

    fn is_interrupted(&self) -> bool {
        let may_stream_again =
            self.heartbeat.is_some() && self.unstreamed_before.is_some_and(|lsn| self.acknowledged >= lsn);
        self.sorter.must_reopen
            || self.catchup.as_ref().is_some_and(Catchup::is_neglected)
            || may_stream_again && !self.sorter.decoder.is_in_transaction()
    }

    fn close(self: Box<Self>) {
        self.catchup.into_iter().for_each(Catchup::close);
        self.heartbeat.into_iter().for_each(Heartbeat::finish);
    }
}
