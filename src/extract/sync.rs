//! Makes published changes safe, off the capturing thread.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::job::Job;
use crate::trail::{Safe, Syncer};

const SYNC_INTERVAL: Duration = Duration::from_millis(500);

pub struct SafePoint<'a> {
    job: &'a Job<'a>,
    /// Each with its trail's name. Emptied by a failure, so that no later sync can claim success.
    syncers: Mutex<Vec<(String, Syncer)>>,
    latest: Mutex<Option<Safe>>,
}

impl<'a> SafePoint<'a> {
    pub fn new(job: &'a Job<'a>, syncers: Vec<(String, Syncer)>) -> Self {
        Self { job, syncers: Mutex::new(syncers), latest: Mutex::new(None) }
    }

    /// What every trail has safe.
    pub fn latest(&self) -> Option<Safe> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The trails first, then the checkpoint file, and only then may the source hear of it.
    pub fn sync(&self) -> Result<Safe> {
        let mut kept = self.syncers.lock().unwrap_or_else(PoisonError::into_inner);
        let mut syncers = std::mem::take(&mut *kept);
        let mut progress = self.job.status().progress.clone();
        progress.trails.clear();
        let mut safes = Vec::new();
        for (trail, syncer) in &mut syncers {
            let safe = syncer.sync()?;
            progress.trails.insert(trail.clone(), safe.location());
            safes.push(safe);
        }
        let least =
            safes.into_iter().min_by_key(|safe| safe.mark().position).context("an earlier sync failed")?;
        progress.mark = Some(least.mark().clone());
        self.job.save_progress(progress)?;
        *kept = syncers;
        *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some(least.clone());
        Ok(least)
    }

    /// Syncs on another thread while `work` runs. A failed sync stops the work and is the outcome.
    pub fn keep_syncing(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (working, finished) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let syncing = scope.spawn(move || {
                while finished.recv_timeout(SYNC_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    self.sync().inspect_err(|_| self.job.life.stop.store(true, Ordering::Relaxed))?;
                }
                Ok(())
            });
            let worked = work();
            drop(working);
            syncing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(worked)
        })
    }
}
