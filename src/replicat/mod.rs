//! The replicat: reads a trail and hands it to the coordinator, resuming from the checkpoint that
//! the target holds.

mod lookout;

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::apply::{Applied, Discards, Feed, Options, Read};
use crate::engine::Claim;
use crate::home::checkpoint::Progress;
use crate::home::control::{Attempt, Errand};
use crate::home::peer::Sender;
use crate::home::registry::{Registry, Replicat, Stage};
use crate::home::seat::Seat;
use crate::home::{Home, log, process, random_id};
use crate::job::reading::{self, Finish, PATIENCE, SAVE_INTERVAL};
use crate::job::{self, Job, Launch};
use crate::load::{self, Link, Tables, Wish, sequences};
use crate::metrics::meter::{self, Meter};
use crate::metrics::stages::{self, State};
use crate::params::{Event, When};
use crate::publish;
use crate::trail::{Damaged, Location};

/// An idle replicat touches its target this often, so that INFO shows a lost connection.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

pub fn run(home: &Home, launch: &Launch) -> Result<()> {
    job::run(home, launch, |job| {
        let replicat = job.group.replicat().context("the group is not a replicat")?;
        let owner = random_id()?;
        let mut claim =
            Claim { name: job.group.name.as_str(), key: &replicat.key, owner: &owner, held_epoch: None };
        match replicat.stage {
            Stage::Unloaded => {
                bail!("the target is not loaded yet; run the redotrail replicate command again")
            }
            Stage::Reversed(_) => {
                bail!("its way back is partly set up; finish that with: CUTOVER {}, REVERSE", job.group.name)
            }
            Stage::Ready | Stage::CutOver => {}
        }
        let _adopted = Meter::new(stages::Stage::Coordinator, "").adopt();
        if job.database.takes_records() {
            return publish::run(job, replicat, &mut claim);
        }
        let _lookout = lookout::start(job);
        let link = || {
            Link::with_settings(job.home, &job.group, job.settings.clone())
                .map(|link| link.stopped_by(&job.life.stop))
        };
        let warn = |error: &anyhow::Error| {
            log::event(
                log::ATTENTION,
                format_args!("Sequences are not moved, and no table can be loaded: {error:#}"),
            )
        };
        Discards::of(job.home, &job.settings).prepare(&job.settings)?;
        let (mut sent, mut sequences) =
            (Sent { collisions: Vec::new(), servers: job.settings.parallel.servers }, None);
        // Each site numbers its own rows.
        let move_sequences = |link: &Link| {
            if job.settings.has_rivals() && !job.settings.is_two_way() {
                log::event(
                    log::NOTICE,
                    "With RESOLVECONFLICT, only SYNC SEQUENCES and CUTOVER move the target's sequences.",
                );
            }
            (!job.settings.has_rivals() && link.up.source.has_rows())
                .then(|| sequences::keep_moving(link.clone()))
        };
        job::hold_heap();
        let registry = Registry::load(job.home)?;
        let root = registry.root_of(&replicat.trail);
        let is_captured_here = registry.writer_of(root).is_some_and(|(_, extract)| !extract.reads_tables);
        is_captured_here.then(link).iter().filter_map(|link| link.as_ref().err()).for_each(warn);
        let is_untold = || {
            registry.owner_of(root).is_none()
                && Sender::load(job.home, root)
                    .is_ok_and(|sender| sender.and_then(|sender| sender.origin).is_none())
        };
        job.keep_connected(|| {
            loop {
                // Another home tells of its source only once it has connected.
                let (was_untold, known) = (is_untold(), link().ok());
                sequences = sequences.take().or_else(|| known.as_ref().map(move_sequences));
                match Session::open(job, replicat, known.as_ref(), &mut claim, sent.servers)?
                    .run(&mut sent, &|| was_untold && !is_untold())?
                {
                    End::Stopped => return Ok(()),
                    End::Told => continue,
                    End::OwedALoad => {}
                }
                let events =
                    finish_loads(job, &link().context("a table is still to be loaded")?, &mut claim)?;
                job.status().suspended |= events.contains(&Event::Suspend);
                if events.contains(&Event::Stop) {
                    job.life.stop.store(true, Ordering::Relaxed);
                }
            }
        })
    })
}

/// Loads the tables that a schema change has emptied, or that a LOAD has left unfinished.
fn finish_loads(job: &Job<'_>, link: &Link, claim: &mut Claim<'_>) -> Result<Vec<Event>> {
    job.load_meanwhile(|| load::run(link, Wish::of(Tables::NoOthers), claim)).map(|outcome| outcome.events)
}

/// What SEND has changed, which holds for later connections too.
struct Sent {
    collisions: Vec<Errand>,
    servers: usize,
}

enum End {
    Stopped,
    /// The source has become known.
    Told,
    OwedALoad,
}

struct Session<'a> {
    job: &'a Job<'a>,
    trail: &'a str,
    feed: Feed<'a>,
    /// `None` if the trail's source is not known.
    link: Option<&'a Link>,
    /// The trail ends here, in a transaction that is not worth reading until it has grown.
    stalled_at: Option<Location>,
    finish: Finish,
    is_over: bool,
    saved: Instant,
    probed: Instant,
}

impl<'a> Session<'a> {
    fn open(
        job: &'a Job<'a>,
        replicat: &'a Replicat,
        link: Option<&'a Link>,
        claim: &mut Claim<'_>,
        servers: usize,
    ) -> Result<Self> {
        let options =
            link.map_or(Options::new(job.home, &job.settings, replicat), |link| link.options(false));
        let (target, known) = (job.database.target(job.settings.fire_triggers)?, job.durable_progress().mark);
        meter::set_session(target.session());
        let mut feed = Feed::open(
            job.home.trail(&replicat.trail),
            target,
            options,
            claim,
            known.map(|mark| mark.position),
        )?;
        feed.set_servers(&job.database, servers)??;
        job.status().takes_servers = feed.coordinator.obstacle().is_none();
        Ok(Self {
            job,
            trail: &replicat.trail,
            feed,
            link,
            stalled_at: None,
            finish: Finish::default(),
            is_over: false,
            saved: Instant::now(),
            probed: Instant::now(),
        })
    }

    /// While a table is owed a load, no progress is reported: WAIT would take the target for complete.
    fn run(mut self, sent: &mut Sent, is_told: &dyn Fn() -> bool) -> Result<End> {
        sent.collisions.iter().try_for_each(|errand| self.feed.run_errand(errand, &|| false).map(drop))?;
        self.job.status().queued = self.feed.coordinator.errors().len();
        if !self.feed.coordinator.is_owed_a_load() {
            self.job.status().consistent_at = self.feed.coordinator.consistent_at();
            self.save()?;
        }
        self.feed.coordinator.run_chores(Some(When::AtStart))?;
        self.job.connected();
        while !self.job.life.must_stop() && !self.is_over {
            let is_mid_transaction = self.feed.coordinator.is_mid_transaction();
            if self.feed.coordinator.is_owed_a_load() && !is_mid_transaction {
                return self.feed.coordinator.finish().map(|()| End::OwedALoad);
            }
            if !is_mid_transaction && is_told() {
                return self.feed.coordinator.finish().map(|()| End::Told);
            } else if !is_mid_transaction {
                self.run_errand(sent)?;
            }
            let is_held = self.job.status().suspended && !is_mid_transaction || self.is_stalled()?;
            let read = if is_held { self.feed.await_servers().map(|()| None)? } else { Some(self.read()?) };
            let is_dry = read == Some(Read::Dry);
            if !self.feed.coordinator.is_owed_a_load() {
                self.report(is_dry);
                self.keep_house(is_dry || read == Some(Read::Held))?;
            }
            self.heed_events(read)?;
            if is_held || read == Some(Read::Held) {
                meter::sleep(State::Idle, PATIENCE);
            } else if is_dry
                && (!self.feed.coordinator.is_owed_a_load() || self.feed.coordinator.is_mid_transaction())
            {
                self.feed.reader.wait(PATIENCE)?;
            }
        }
        self.feed.flush().map(drop).or_else(|error| self.feed.give_up(error))?;
        self.feed.coordinator.finish()?;
        self.feed.coordinator.run_chores(Some(When::AtExit))?;
        if !self.feed.coordinator.is_owed_a_load() {
            self.report(false);
            self.save()?;
        } else {
            log::event(
                log::ATTENTION,
                "It stops with a table emptied and not yet loaded again; START does that first.",
            );
        }
        Ok(End::Stopped)
    }

    fn read(&mut self) -> Result<Read> {
        match (self.feed.read(None), self.link) {
            // The way past damage begins at the position that INFO shows.
            (Err(error), _) if error.is::<Damaged>() && !self.feed.coordinator.is_owed_a_load() => {
                self.feed.coordinator.finish().and_then(|()| self.save()).and(Err(error))
            }
            (Err(error), Some(link)) => link.rescue(&mut self.feed, error).map(|()| Read::More),
            (Err(error), None) => self.feed.give_up(error).map(|()| Read::More),
            (read, _) => read,
        }
    }

    fn run_errand(&mut self, sent: &mut Sent) -> Result<()> {
        let Some((errand, asker)) = self.job.take_errand() else { return Ok(()) };
        let mut attempts = self.feed.run_errand(&errand, &|| self.job.life.must_stop())?;
        if let Errand::Servers(servers) = errand {
            let failure = self.set_servers(servers, sent)?;
            attempts.extend(failure.is_some().then_some(Attempt { id: 0, failure, left_out: 0 }));
        }
        sent.collisions.extend(matches!(errand, Errand::Collisions(..)).then_some(errand));
        self.report(false);
        // The asker may have gone.
        asker.send(attempts).ok();
        Ok(())
    }

    /// Returns why it goes on with as many as before, if it does.
    fn set_servers(&mut self, servers: usize, sent: &mut Sent) -> Result<Option<String>> {
        if let Some(why) = self.feed.coordinator.obstacle().filter(|_| servers > 1) {
            return Ok(Some(why.into()));
        }
        if let Err(error) = self.feed.set_servers(&self.job.database, servers)? {
            return self
                .feed
                .set_servers(&self.job.database, sent.servers)?
                .map(|()| Some(format!("{error:#}")));
        }
        sent.servers = servers;
        log::event(log::RETUNED, format_args!("APPLY_PARALLELISM is {servers} until the replicat stops."));
        Ok(None)
    }

    /// Those of marker rows, and the END.
    fn heed_events(&mut self, read: Option<Read>) -> Result<()> {
        for event in self.feed.coordinator.take_events() {
            match event {
                Event::Stop => self.is_over = true,
                Event::Suspend => self.job.status().suspended = true,
                _ => self.job.report_statistics(),
            }
        }
        if let Some(read) = read {
            self.is_over |= self.finish.is_reached(self.job, read, self.feed.coordinator.gathered())?;
        }
        Ok(())
    }

    fn report(&mut self, is_dry: bool) {
        let counts = self.feed.coordinator.take_counts();
        counts.iter().for_each(|(flow, counts)| self.job.count(flow, *counts));
        let (settled, mut status) = (self.feed.coordinator.settled(), self.job.status());
        let has_moved = status.progress.mark.as_ref() != Some(&settled.mark);
        let moved_to = settled.source_time.filter(|_| has_moved);
        let lag_ms = reading::note_lag(&mut status, moved_to, is_dry, !counts.is_empty());
        let due = self.feed.due().map(|due| format!("{}, by DEFERAPPLYINTERVAL", due.local("%F %T")));
        status.details = Vec::from_iter(due.map(|due| ("Next Transaction".into(), due)));
        status.queued = self.feed.coordinator.errors().len();
        status.servers = self.feed.coordinator.servers();
        status.at_end = is_dry && !self.feed.coordinator.is_mid_transaction();
        meter::settle(status.at_end.then(|| self.feed.reader.level()), moved_to);
        let location =
            if status.at_end { self.feed.reader.location().max(settled.location) } else { settled.location };
        status.progress = self.progress(settled, location, lag_ms);
    }

    fn keep_house(&mut self, is_dry: bool) -> Result<()> {
        self.feed.coordinator.secure()?;
        self.feed.coordinator.run_chores(None)?;
        if is_dry && self.probed.elapsed() >= PROBE_INTERVAL {
            self.probed = Instant::now();
            if self.feed.coordinator.is_mid_transaction() {
                self.let_go_if_abandoned()
            } else {
                self.feed.reader.rest();
                self.feed.coordinator.probe().map(|()| job::trim_heap())
            }?;
        }
        if self.saved.elapsed() >= SAVE_INTERVAL { self.save() } else { Ok(()) }
    }

    /// Gives the target its locks back if the extract died in the middle of a large transaction, or may be in
    /// flow control until the transactions before that are durable.
    fn let_go_if_abandoned(&mut self) -> Result<()> {
        let (home, registry) = (self.job.home, Registry::load(self.job.home)?);
        let path = registry.path_to(self.trail);
        let running = path
            .iter()
            .map(|(group, ..)| process::running(home, &group.program()))
            .collect::<Result<Option<Vec<_>>>>()?;
        let root = registry.root_of(self.trail);
        let seat = registry
            .owner_of(root)
            .map_or(Seat::of_trail(home, root), |owner| Seat::of_server(home, &owner.name));
        let coordinator = &self.feed.coordinator;
        let is_awaited = coordinator.durable().last_change != coordinator.settled().last_change
            && home.trail(self.trail).pool()?.is_some();
        if !is_awaited && running.is_some() && (registry.writer_of(root).is_some() || seat.holder().is_some())
        {
            return Ok(());
        }
        self.stalled_at = Some(self.feed.reader.location());
        self.feed.start_over()
    }

    fn is_stalled(&mut self) -> Result<bool> {
        if self.stalled_at.is_some() && self.job.home.trail(self.trail).end()? != self.stalled_at {
            self.stalled_at = None;
        }
        Ok(self.stalled_at.is_some())
    }

    fn save(&mut self) -> Result<()> {
        self.saved = Instant::now();
        let (durable, lag_ms) = (self.feed.coordinator.durable(), self.job.status().progress.lag_ms);
        let mut progress = self.progress(durable, durable.location, lag_ms);
        // Until it has read the trail, the group has stored no checkpoint in the target.
        progress.mark = progress.mark.filter(|_| durable.trail_id.is_some());
        self.job.save_progress(progress)
    }

    fn progress(&self, applied: &Applied, location: Location, lag_ms: u64) -> Progress {
        reading::progress(self.trail, location, applied.mark.clone(), applied.source_time, lag_ms)
    }
}
