//! Reads a backlog through SQL, up to a goal at which the replication stream takes over.
//!
//! A walsender makes a system call for each message, which costs it more than decoding a small row does. The SQL
//! function sends the same messages in bulk. It reads a temporary copy of the slot, so the slot itself still moves
//! only by what is acknowledged. But each call reads the log again from the copy's restart position, and gathers its
//! whole result on the server first. So calls grow from small to bounded, and catching up is given up, for the stream,
//! wherever it does not pay or does not work.
//!
//! So that the extract and its readers have work while a result is gathered, two copies take stretches of the log in turn.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::slot_copy::{CALL_BYTES, Call, SlotCopy};
use super::{Lsn, slot};
use crate::engine::Database;
use crate::home::log;

/// The least backlog for which a stream that is being opened catches up.
const OPEN_BYTES: u64 = 8 << 20;
/// The least for which a stream is opened anew.
const REOPEN_BYTES: u64 = 64 << 20;
/// The first call shows what the rows are like. Each one after the second returns twice as many as the last.
const FIRST_MESSAGES: u64 = 2000;
const SECOND_MESSAGES: u64 = 40_000;
/// Nobody waits for a call ahead, so it may return this many times more.
const GROWTH_AHEAD: u64 = 16;
/// Reading log again, with no output, is about this much faster than decoding it.
const REREADING_SPEED: u64 = 4;
/// The log that one copy takes before it is the other's turn; more, if it must read more than that again.
const STRETCH_BYTES: u64 = 128 << 20;
/// The largest result that is aimed at.
const RESULT_BYTES: u64 = 256 << 20;
/// The slot lets go of no log before the goal is reached.
const GOAL_BYTES: u64 = 4 << 30;
/// The size of a page of the log is a multiple of this.
const PAGE_BYTES: u64 = 1024;
const PAGE_HEADER_BYTES: u64 = 40;
/// For messages larger than this on average, the stream is faster.
const LARGE_MESSAGE_BYTES: u64 = 4096;
/// A call whose result is not taken holds a snapshot, and with it the source's vacuum.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_CALL: Duration = Duration::from_secs(300);
const REREADS: &str = "each call would read too much of the log again";

/// The last goal. Whatever keeps us from reaching it, it is not tried for again. A process has one capture.
static TRIED_UNTIL: AtomicU64 = AtomicU64::new(0);

/// What a slot has before it.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub restart: Lsn,
    pub end: Lsn,
}

impl Backlog {
    fn is_new_from(self, position: Lsn, least_bytes: u64) -> bool {
        self.end.0 >= position.0 + least_bytes && position.0 >= TRIED_UNTIL.load(Ordering::Relaxed)
    }

    fn pays_from(self, position: Lsn) -> bool {
        position.0.saturating_sub(self.restart.0)
            <= (self.end.0.saturating_sub(position.0) / 2).min(CALL_BYTES)
    }

    pub fn is_worth_reopening_at(self, position: Lsn) -> bool {
        self.is_new_from(position, REOPEN_BYTES) && self.pays_from(position)
    }
}

pub enum Sequel {
    Call,
    Reached,
    GivenUp,
}

/// The copy that decodes the next stretch of log meanwhile, from where its call begins.
struct Ahead {
    copy: SlotCopy,
    until: Lsn,
}

/// The limits of the next calls.
#[derive(Clone, Copy)]
struct Size {
    messages: u64,
    messages_ahead: u64,
    stretch: u64,
}

pub struct Catchup {
    /// The one whose replies are due.
    pub copy: SlotCopy,
    ahead: Option<Ahead>,
    /// Opens the second copy, which is tried once.
    open_second: Option<Box<dyn FnOnce() -> Result<SlotCopy>>>,
    pub goal: Lsn,
    /// When the extract last came for more.
    pub asked: Instant,
}

pub fn give_up(reason: impl std::fmt::Display) {
    log::event(log::STREAMING, format_args!("The backlog is read from the stream, since {reason}."));
}

/// A position at or just before `lsn` at which one reader can end and another begin. They must agree on which side of it
/// each commit is, and could differ only if it lay in the header of a page.
fn border(lsn: u64) -> Lsn {
    Lsn(if lsn % PAGE_BYTES <= PAGE_HEADER_BYTES { lsn - lsn % PAGE_BYTES } else { lsn })
}

impl Catchup {
    /// `None` unless it pays. All before `position` has been captured.
    pub fn open(
        database: &Database,
        id: &str,
        slot: &slot::State,
        position: Lsn,
        streams: bool,
    ) -> Option<Self> {
        let backlog = slot.backlog.filter(|backlog| backlog.is_new_from(position, OPEN_BYTES))?;
        if !backlog.pays_from(position) {
            give_up(REREADS);
            return None;
        }
        let goal = border(backlog.end.0.min(position.0 + GOAL_BYTES));
        TRIED_UNTIL.store(goal.0, Ordering::Relaxed);
        let opened = Self::begin(database.clone(), id.to_owned(), slot.confirmed, goal, streams);
        opened.inspect_err(|error| give_up(format_args!("the slot cannot be copied: {error:#}"))).ok()
    }

    fn begin(database: Database, id: String, confirmed: Lsn, goal: Lsn, streams: bool) -> Result<Self> {
        let open = move || SlotCopy::open(&database, &id, streams);
        let mut copy = open()?;
        ensure!(copy.call.confirmed == confirmed, "it has moved meanwhile");
        copy.call(goal, FIRST_MESSAGES)?;
        log::event(log::CATCHING_UP, format_args!("Catching up through SQL, from {confirmed} to {goal}."));
        Ok(Self { copy, ahead: None, open_second: Some(Box::new(open)), goal, asked: Instant::now() })
    }

    /// Whether the extract has been suspended, or in flow control, for too long.
    pub fn is_neglected(&self) -> bool {
        let mut copies = self.ahead.iter().map(|ahead| &ahead.copy).chain([&self.copy]);
        self.asked.elapsed() > LONGEST_PAUSE || copies.any(|copy| copy.call.began.elapsed() > LONGEST_CALL)
    }

    pub fn close(self) {
        if self.is_neglected() {
            give_up("capture is paused or slow");
        }
    }

    /// After `Reply::End`. A call that ends inside a large transaction is followed by one that takes all the rest.
    pub fn go_on(&mut self, is_in_large_transaction: bool) -> Result<Sequel> {
        let (Call { from, restart, confirmed, messages, bytes, .. }, call_bytes) =
            (self.copy.call, self.copy.call_bytes);
        let behind = confirmed.0.saturating_sub(restart.0);
        let message_bytes = bytes.div_ceil(messages.max(1)).max(1);
        let reason = match () {
            () if confirmed >= self.goal => return Ok(Sequel::Reached),
            () if confirmed <= from => "the server has not moved the slot's copy",
            () if behind >= CALL_BYTES.min(call_bytes * REREADING_SPEED) => REREADS,
            () if message_bytes > LARGE_MESSAGE_BYTES => "its rows are large",
            () if is_in_large_transaction && self.goal.0 - confirmed.0 > call_bytes => {
                "a transaction may be too large for one call"
            }
            () if is_in_large_transaction => {
                (self.ahead, self.open_second) = (None, None);
                return self.copy.call(self.goal, i32::MAX as u64).map(|()| Sequel::Call);
            }
            () => {
                let reread = messages * behind / (confirmed.0 - from.0) / REREADING_SPEED;
                let (wanted, most) =
                    (reread.max(messages * 2).max(SECOND_MESSAGES), RESULT_BYTES / message_bytes);
                let size = Size {
                    messages: most.min(wanted),
                    messages_ahead: most.min(wanted * GROWTH_AHEAD),
                    stretch: STRETCH_BYTES.max(from.0.saturating_sub(restart.0)),
                };
                return self.take_turns(size).map(|()| Sequel::Call);
            }
        };
        give_up(reason);
        Ok(Sequel::GivenUp)
    }

    /// Keeps both copies at work.
    fn take_turns(&mut self, size: Size) -> Result<()> {
        let confirmed = self.copy.call.confirmed;
        let left = self.goal.0 - confirmed.0;
        if let Some(Ahead { copy, until }) = self.ahead.take_if(|ahead| confirmed >= ahead.copy.call.from) {
            let finished = std::mem::replace(&mut self.copy, copy);
            self.send_ahead(finished, until, size)
        } else if let Some(open) = self.open_second.take().filter(|_| left >= 2 * OPEN_BYTES) {
            let split = border(confirmed.0 + size.stretch.min(left / 2));
            self.copy.call(split, size.messages)?;
            let tell = |error: &anyhow::Error| {
                log::event(
                    log::CATCHING_UP,
                    format_args!("One session decodes the backlog, since {error:#}."),
                )
            };
            open().inspect_err(tell).map_or(Ok(()), |second| self.send_ahead(second, split, size))
        } else {
            self.copy.call(self.ahead.as_ref().map_or(self.goal, |ahead| ahead.copy.call.from), size.messages)
        }
    }

    fn send_ahead(&mut self, mut copy: SlotCopy, from: Lsn, size: Size) -> Result<()> {
        if from < self.goal {
            let until = self.goal.min(border(from.0 + size.stretch));
            copy.call_from(from, until, size.messages_ahead)?;
            self.ahead = Some(Ahead { copy, until });
        }
        Ok(())
    }
}
