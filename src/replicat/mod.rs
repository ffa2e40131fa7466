//! The replicat: reads a trail and hands it to the coordinator, resuming from the checkpoint that
//! the target holds.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::apply::{Applied, Coordinator, Next, Options};
use crate::engine::{Claim, Database, LoadKey, Target};
use crate::home::checkpoint::Progress;
use crate::home::registry::{Registry, Replicat};
use crate::home::{Home, log, process, random_id};
use crate::job::{self, Job, Launch};
use crate::params;
use crate::trail::{Event, Location, Reader};

/// The longest that the replicat goes without looking at requests to stop or suspend.
const PATIENCE: Duration = Duration::from_millis(100);
/// How many records are read between such looks.
const RECORDS_PER_TURN: u32 = 1024;
/// The checkpoint file only serves purging and INFO, and costs two syncs.
const SAVE_INTERVAL: Duration = Duration::from_millis(500);
/// An idle replicat touches its target this often, so that INFO shows a lost connection.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

pub fn run(home: &Home, launch: &Launch) -> Result<()> {
    job::run(home, launch, |job| {
        let replicat = job.group.replicat().context("the group is not a replicat")?;
        let owner = random_id()?;
        let mut claim =
            Claim { name: job.group.name.as_str(), key: &replicat.key, owner: &owner, held_epoch: None };
        job.keep_connected(|| Session::open(job, replicat, &mut claim)?.run())
    })
}

struct Session<'a> {
    job: &'a Job<'a>,
    trail: &'a str,
    reader: Reader,
    coordinator: Coordinator<'a>,
    /// The trail ends here, in a transaction that is not worth reading until it has grown.
    stalled_at: Option<Location>,
    saved: Instant,
    probed: Instant,
}

/// Where the target says to resume, or else where the group was positioned.
fn resume_point(
    job: &Job<'_>,
    replicat: &Replicat,
    target: &mut dyn Target,
    claim: &mut Claim<'_>,
) -> Result<Applied> {
    let claimed = target.claim(claim)?;
    claim.held_epoch = Some(claimed.epoch);
    let stored = claimed
        .state
        .as_deref()
        .map(Applied::decode)
        .transpose()?
        .filter(|applied| applied.generation == replicat.generation);
    let known = job.durable_progress().mark.map(|mark| mark.position);
    let Some(stored) = stored else {
        ensure!(
            known.is_none(),
            "the target has no checkpoint of this replicat, although changes were applied: it is another database, or was \
             restored. Correct TARGETDB, or say where to begin with ALTER REPLICAT {}, EXTSEQNO n or BEGIN NOW",
            job.group.name
        );
        return Ok(Applied::start(replicat.generation, replicat.start, replicat.after.unwrap_or_default()));
    };
    if let Some(known) = known.filter(|known| stored.mark.position < *known) {
        log::event(
            log::ATTENTION,
            format_args!(
                "The target went back from position {known} to {}; applying again from there.",
                stored.mark.position
            ),
        );
    }
    Ok(stored)
}

/// As far as the addresses in this home's parameter files tell.
fn targets_its_source(job: &Job<'_>, replicat: &Replicat) -> bool {
    let source = || {
        let registry = Registry::load(job.home).ok()?;
        let (extract, _) = registry.writer_of(&replicat.trail)?;
        params::load_for(&extract.parameter_file(job.home), &extract.program())
            .ok()?
            .login
            .resolve(job.home)
            .ok()
    };
    source()
        .and_then(|address| Database::new(job.home, address).ok())
        .is_some_and(|source| job.database.is_same_as(&source))
}

impl<'a> Session<'a> {
    fn open(job: &'a Job<'a>, replicat: &'a Replicat, claim: &mut Claim<'_>) -> Result<Self> {
        let mut target = job.database.target(job.settings.fire_triggers)?;
        let mut resume = resume_point(job, replicat, &mut *target, claim)?;
        // A power cut may have moved the file's blocks, so only the file is taken from the hint.
        resume.location = Location { rba: 0, ..resume.location }.max(replicat.start);
        let skip_before = resume.last_change.map_or(resume.mark.position, |last| last.position);
        let loads = target.loads(LoadKey { group: &replicat.key, generation: replicat.generation })?;
        if let Some((table, _)) = loads.iter().find(|(_, position)| position.is_none()) {
            bail!("the load of {table} is unfinished. Run: LOAD REPLICAT {}", job.group.name);
        }
        let trail = job.home.trail(&replicat.trail);
        resume.check_trail(&trail)?;
        let reader = Reader::open(&trail, resume.location, skip_before)?;
        let coordinator = Coordinator::new(
            target,
            Options {
                settings: &job.settings,
                group: replicat,
                is_source: targets_its_source(job, replicat),
            },
            resume,
            loads,
        );
        Ok(Self {
            job,
            trail: &replicat.trail,
            reader,
            coordinator,
            stalled_at: None,
            saved: Instant::now(),
            probed: Instant::now(),
        })
    }

    fn run(mut self) -> Result<()> {
        self.save()?;
        self.job.connected();
        while !self.job.life.must_stop() {
            let is_suspended = self.job.status().suspended && !self.coordinator.is_mid_transaction();
            let is_held = is_suspended || self.is_stalled()?;
            let is_dry = !is_held && self.read(RECORDS_PER_TURN)? && self.flush()?;
            self.report(is_dry);
            self.keep_house(is_dry)?;
            if is_held {
                std::thread::sleep(PATIENCE);
            } else if is_dry {
                self.reader.wait(PATIENCE)?;
            }
        }
        self.flush()?;
        self.coordinator.finish()?;
        self.report(false);
        self.save()
    }

    /// Returns whether the trail has no more for now.
    fn read(&mut self, records: u32) -> Result<bool> {
        for _ in 0..records {
            match self.reader.next() {
                Ok(Event::Lcr(lcr, location)) => {
                    if let Next::Rewind(location) = self.coordinator.take(&lcr, location)? {
                        self.reader.rewind(location);
                    }
                }
                Ok(Event::File(header)) => self.coordinator.file(header)?,
                Ok(Event::End) => return Ok(true),
                // What came before the damage is good, and is applied before the group stops.
                Err(error) => ensure!(!self.flush()?, error),
            }
        }
        Ok(false)
    }

    /// Returns whether all that was read is settled, and not to be read again.
    fn flush(&mut self) -> Result<bool> {
        let Next::Rewind(location) = self.coordinator.flush()? else { return Ok(true) };
        self.reader.rewind(location);
        Ok(false)
    }

    fn report(&mut self, is_dry: bool) {
        let counts = self.coordinator.take_counts();
        counts.iter().for_each(|(flow, counts)| self.job.count(flow, *counts));
        let (settled, mut status) = (self.coordinator.settled(), self.job.status());
        let has_moved = status.progress.mark.as_ref() != Some(&settled.mark);
        let lag_ms = match settled.source_time {
            Some(time) if has_moved => time.elapsed().as_millis() as u64,
            _ if is_dry => 0,
            _ => status.progress.lag_ms,
        };
        if !counts.is_empty() {
            status.last_record_lag_ms = Some(lag_ms);
        }
        status.at_end = is_dry && !self.coordinator.is_mid_transaction();
        let location =
            if status.at_end { self.reader.location().max(settled.location) } else { settled.location };
        status.progress = self.progress(settled, location, lag_ms);
    }

    fn keep_house(&mut self, is_dry: bool) -> Result<()> {
        self.coordinator.secure()?;
        if is_dry && self.probed.elapsed() >= PROBE_INTERVAL {
            self.probed = Instant::now();
            if self.coordinator.is_mid_transaction() {
                self.let_go_if_abandoned()
            } else {
                self.coordinator.probe()
            }?;
        }
        if self.saved.elapsed() >= SAVE_INTERVAL { self.save() } else { Ok(()) }
    }

    /// Gives the target its locks back if the extract died in the middle of a large transaction.
    fn let_go_if_abandoned(&mut self) -> Result<()> {
        let (home, registry) = (self.job.home, Registry::load(self.job.home)?);
        if registry
            .writer_of(self.trail)
            .map(|(extract, _)| process::running(home, &extract.program()))
            .transpose()?
            .flatten()
            .is_some()
        {
            return Ok(());
        }
        self.stalled_at = Some(self.reader.location());
        if let Next::Rewind(location) = self.coordinator.start_over()? {
            self.reader.rewind(location);
        }
        Ok(())
    }

    fn is_stalled(&mut self) -> Result<bool> {
        if self.stalled_at.is_some() && self.job.home.trail(self.trail).end()? != self.stalled_at {
            self.stalled_at = None;
        }
        Ok(self.stalled_at.is_some())
    }

    fn save(&mut self) -> Result<()> {
        self.saved = Instant::now();
        let (durable, lag_ms) = (self.coordinator.durable(), self.job.status().progress.lag_ms);
        let mut progress = self.progress(durable, durable.location, lag_ms);
        // Until it has read the trail, the group has stored no checkpoint in the target.
        progress.mark = progress.mark.filter(|_| durable.trail_id.is_some());
        self.job.save_progress(progress)
    }

    fn progress(&self, applied: &Applied, location: Location, lag_ms: u64) -> Progress {
        Progress {
            mark: Some(applied.mark.clone()),
            source_time: applied.source_time,
            lag_ms,
            trails: [(self.trail.to_owned(), location)].into(),
        }
    }
}
