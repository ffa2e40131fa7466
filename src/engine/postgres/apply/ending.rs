//! Ends a transaction: at once, or when the session is next needed.

use anyhow::{Result, anyhow, ensure};
use postgres_protocol::message::frontend;

use super::super::checkpoint;
use super::super::describe::UNCHANGED;
use super::{Applier, Expected};
use crate::engine::{Fault, Note, joined};
use crate::faults;

/// Work that the server has been left with.
#[derive(Default)]
pub enum Ahead {
    #[default]
    Nothing,
    /// A part of the open transaction.
    Part,
    /// A transaction that lacks only its COMMIT.
    Whole,
    Committed,
    /// Kept, since a caller that can do without its own request may pass over an error.
    Failed(anyhow::Error),
}

impl Ahead {
    pub fn is_at_work(&self) -> bool {
        matches!(self, Self::Part | Self::Whole)
    }

    pub fn confirm(&self) -> Result<()> {
        ensure!(matches!(self, Self::Committed), "the transaction that was sent ahead was rolled back");
        Ok(())
    }

    pub fn forget_failure(&mut self) {
        if let Self::Failed(_) = self {
            *self = Self::Nothing;
        }
    }
}

impl Applier {
    /// Asked while our writes hold their locks, so the answer stays true.
    pub(super) fn queue_unchanged(&mut self) -> Result<()> {
        let written = std::mem::take(&mut self.written);
        let tables = || written.iter().map(|handle| &self.tables[*handle]);
        let names = joined(tables(), ",", |table| {
            format!("\"{}\"", table.name.replace('\\', "\\\\").replace('"', "\\\""))
        });
        let versions = tables().map(|table| table.version).sum::<u64>().to_string();
        self.queue_fixed(UNCHANGED, &[&format!("{{{names}}}"), &versions], Expected::UnchangedTables)
    }

    /// All that comes before the COMMIT.
    pub(super) fn queue_ending(&mut self, note: Note<'_>, durable: bool) -> Result<()> {
        self.begin()?;
        self.after_defining()?;
        self.queue_unchanged()?;
        if let Note::Checkpoint { position, state } = note {
            let ([key, owner, epoch], server) = (self.claimed.clone(), self.server.clone());
            let sql = if server.is_some() { checkpoint::ADVANCE_SERVER } else { checkpoint::ADVANCE };
            let values = [&key, &owner, &epoch, position, state].into_iter().chain(server.as_deref());
            self.queue_fixed(sql, &values.collect::<Vec<_>>(), Expected::OwnCheckpoint)?;
        }
        if durable {
            let level = self.durable_level.clone();
            self.queue_fixed(
                "SELECT set_config('synchronous_commit', $1, true)",
                &[&level],
                Expected::Anything,
            )?;
        }
        Ok(())
    }

    /// Once every reply has been checked.
    pub(super) fn commit_checked(&mut self) -> Result<()> {
        self.in_transaction = false;
        self.queue_fixed("COMMIT", &[], Expected::Anything)?;
        self.round_trip().map(drop)
    }

    pub(super) fn leave_to_server(&mut self, commit: Option<(Note<'_>, bool)>) -> Result<bool> {
        self.await_ahead()?;
        match commit {
            Some(_) if !self.written_keys.is_empty() => return Ok(false),
            Some((note, durable)) => self.queue_ending(note, durable)?,
            None => {}
        }
        frontend::sync(&mut self.connection.output);
        self.ahead = if commit.is_some() { Ahead::Whole } else { Ahead::Part };
        self.connection.offer().map(|()| true)
    }

    #[inline]
    pub(super) fn await_ahead(&mut self) -> Result<()> {
        if self.ahead.is_at_work() {
            let is_whole = matches!(std::mem::take(&mut self.ahead), Ahead::Whole);
            let outcome = self.check_replies().and_then(|_| match is_whole {
                true => {
                    faults::pass("commit_ahead")?;
                    self.commit_checked()?;
                    faults::pass("committed_ahead")?;
                    Ok(Ahead::Committed)
                }
                false => Ok(Ahead::Nothing),
            });
            self.ahead = outcome.unwrap_or_else(Ahead::Failed);
        }
        let Ahead::Failed(error) = &self.ahead else { return Ok(()) };
        Err(error.downcast_ref::<Fault>().map_or_else(|| anyhow!("{error:#}"), |fault| fault.clone().into()))
    }
}
