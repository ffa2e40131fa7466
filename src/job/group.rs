//! One run of a group: its settings, its live status and its checkpoint file.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

use super::{Launch, Life, reports};
use crate::engine::{Database, Fault, FaultKind};
use crate::home::checkpoint::{Checkpoint, Progress, Run};
use crate::home::control::{self, Attempt, Errand, GroupRequest, Status};
use crate::home::registry::{Group, Registry};
use crate::home::{GroupName, Home, ProgramKind, log, process};
use crate::lcr::{Position, Time};
use crate::load::{Outcome, Upstream, fit};
use crate::metrics::stages::State;
use crate::metrics::{Counts, Flow, Layout, Statistics, meter};
use crate::params::{self, Settings};

const DEFAULT_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(10);
const ROLLOVER_PATIENCE: Duration = Duration::from_secs(8);
const NAP: Duration = Duration::from_millis(100);

/// What the threads that answer the shell share with the group's own.
struct Shared {
    status: Arc<Mutex<Status>>,
    statistics: Mutex<Statistics>,
    wants_rollover: AtomicBool,
    /// What SEND has made of STREAMSPOOLSIZE.
    pool_bytes: Mutex<Option<u64>>,
    /// It is a replicat whose target takes records.
    publishes: AtomicBool,
    /// Held by the one thread that has an errand waiting or under way.
    turn: Mutex<()>,
    errand: Mutex<Option<(Errand, Sender<Vec<Attempt>>)>>,
}

pub struct Job<'a> {
    pub home: &'a Home,
    pub life: &'a Life,
    pub(super) launch: &'a Launch,
    pub group: Group,
    pub settings: Settings,
    pub database: Database,
    checkpoint: &'a Mutex<Checkpoint>,
    shared: Arc<Shared>,
}

/// Runs `work` as the group that `launch` names, and records how it ended.
pub fn run(home: &Home, launch: &Launch, work: fn(&Job<'_>) -> Result<()>) -> Result<()> {
    let program = &launch.program;
    launch.live(home, |life| {
        let name = GroupName::try_from(program.name().to_owned()).map_err(anyhow::Error::msg)?;
        let group = Registry::load(home)?.group(&name)?.clone();
        ensure!(group.program() == *program, "{name} was not added as {}", program.kind.keyword());
        let mut checkpoint = Checkpoint::load(home, program)?;
        if !launch.is_unattended {
            process::release(home, program)?;
        } else if process::is_held(home, program) {
            // STOP has called this restart off, and takes the record for how it ended.
            (checkpoint.run, checkpoint.error) = (Run::Stopped, None);
            return checkpoint.save(home, program);
        }
        (checkpoint.run, checkpoint.error, checkpoint.started) = (Run::Started, None, Some(Time::now()));
        checkpoint.startup = checkpoint.current.clone();
        checkpoint.save(home, program)?;

        let checkpoint = Mutex::new(checkpoint);
        let outcome = Job::new(home, life, launch, group, &checkpoint).and_then(|job| {
            job.check_fit()?;
            if job.settings.only_checks {
                log::event(log::EVENT, "CHECKPARAMS has found no mistakes. Take it out to run the group.");
                life.ready();
                return Ok(());
            }
            let outcome = reports::beside(&job, || work(&job));
            job.shared.report_statistics();
            outcome
        });
        let mut checkpoint = checkpoint.lock();
        checkpoint.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        checkpoint.run = if outcome.is_ok() { Run::Stopped } else { Run::Failed };
        outcome.and(checkpoint.save(home, program))
    })
}

impl<'a> Job<'a> {
    fn new(
        home: &'a Home,
        life: &'a Life,
        launch: &'a Launch,
        group: Group,
        checkpoint: &'a Mutex<Checkpoint>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            status: Mutex::new(Status { progress: checkpoint.lock().current.clone(), ..Status::default() })
                .into(),
            statistics: Mutex::new(Statistics::new(Time::now())),
            wants_rollover: AtomicBool::new(false),
            publishes: AtomicBool::new(false),
            pool_bytes: Mutex::default(),
            turn: Mutex::default(),
            errand: Mutex::default(),
        });
        let (answering, kind) = (shared.clone(), launch.program.kind);
        control::serve(home, &launch.program, move |request| answering.answer(request, kind))?;

        Registry::load(home)?.check_not_evicted(&group)?;
        let settings = params::load_for(home, &launch.parameter_file, &launch.program)?;
        checkpoint.lock().read = Some(settings.checksum);
        checkpoint.lock().save(home, &launch.program)?;
        log::report(&settings.echo);
        settings.notices.iter().for_each(|notice| log::event(log::NOTICE, notice));
        ensure!(
            settings.has_login() || group.input().is_some(),
            "the source is missing: add SOURCEDB or USERIDALIAS to the parameter file"
        );
        let database = Database::new(home, settings.login.resolve(home)?)?.stopped_by(life.stop.clone());
        let misfits = group.replicat().map(|_| settings.misfits(database.engine())).unwrap_or_default();
        ensure!(misfits.is_empty(), "the parameter file does not fit the target: {}", misfits.join("; "));
        shared.publishes.store(database.takes_records(), Ordering::Relaxed);
        shared.status.lock().delay_ms = settings.delay.as_millis() as u64;
        Ok(Self { home, life, launch, group, settings, database, checkpoint, shared })
    }

    /// Only a file that has changed is checked: the tables may be ahead of the changes that are still to
    /// be read, and that must not keep a group from going on.
    fn check_fit(&self) -> Result<()> {
        let Settings { checksum, only_checks, .. } = self.settings;
        if self.checkpoint.lock().checked == Some(checksum) && !only_checks {
            return Ok(());
        }
        match fit::check(self.home, &self.group, &self.settings, &self.database) {
            Err(error) if Fault::kind_of(&error).is_some() && !only_checks => {
                log::report(format_args!("Names and types are not checked: {error:#}"))
            }
            warnings => {
                warnings?.iter().for_each(|warning| log::event(log::ATTENTION, warning));
                self.checkpoint.lock().checked = Some(checksum);
            }
        }
        Ok(())
    }

    /// A position after all that the source has committed; the first of all if it is not in this home.
    pub fn last_committed(&self) -> Result<Position> {
        let own = self.group.extract().and_then(|extract| extract.trails.keys().next()).map(String::as_str);
        let upstream = self.group.input().or(own).and_then(|trail| Upstream::of(self.home, trail).ok());
        upstream.map_or(Ok(Position::default()), |upstream| upstream.barrier())
    }

    /// For a load that a running replicat does by itself. A schema that will not settle is waited for.
    pub fn load_meanwhile(&self, load: impl FnOnce() -> Result<Outcome>) -> Result<Outcome> {
        self.status().details = vec![("Loading".into(), "other changes wait until that is done".into())];
        let spell = meter::enter(State::Ddl);
        let loaded = load();
        drop(spell);
        self.status().details.clear();
        let outcome = loaded.map_err(|error| match Fault::kind_of(&error) {
            Some(FaultKind::Stale) => Fault::error(FaultKind::Busy, format!("{error:#}")),
            _ => error,
        })?;
        outcome.left_out.iter().chain(&outcome.notices).for_each(|notice| log::event(log::ATTENTION, notice));
        Ok(outcome)
    }

    pub fn report_statistics(&self) {
        self.shared.report_statistics();
    }

    pub(super) fn operations(&self) -> u64 {
        self.shared.statistics.lock().operations()
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.shared.status.lock()
    }

    /// For a thread that may outlive the job.
    pub fn shared_status(&self) -> Arc<Mutex<Status>> {
        self.shared.status.clone()
    }

    pub fn pool_bytes(&self) -> Option<u64> {
        *self.shared.pool_bytes.lock()
    }

    pub fn count(&self, flow: &Flow, counts: Counts) {
        self.shared.statistics.lock().add(flow, counts, Time::now());
    }

    /// The asker waits until the request is taken.
    pub fn is_asked_to_roll(&self) -> bool {
        self.shared.wants_rollover.load(Ordering::Relaxed)
    }

    pub fn take_rollover_request(&self) -> bool {
        self.shared.wants_rollover.swap(false, Ordering::Relaxed)
    }

    pub fn take_errand(&self) -> Option<(Errand, Sender<Vec<Attempt>>)> {
        self.shared.errand.lock().take()
    }

    /// What the checkpoint file says.
    pub fn durable_progress(&self) -> Progress {
        self.checkpoint.lock().current.clone()
    }

    /// Writes the checkpoint file if it has moved, or has not been confirmed for a while.
    pub fn save_progress(&self, progress: Progress) -> Result<()> {
        let is_waiting = self.status().waiting.is_some();
        let queued = self.status().queued;
        let mut checkpoint = self.checkpoint.lock();
        checkpoint.queued = queued;
        let interval = self.settings.checkpoint_interval.unwrap_or(DEFAULT_CHECKPOINT_INTERVAL);
        let is_fresh = checkpoint
            .updated
            .is_some_and(|updated| updated.elapsed() < interval && Some(updated) >= checkpoint.started);
        let has_moved = (&checkpoint.current.mark, &checkpoint.current.trails, &checkpoint.current.sent)
            != (&progress.mark, &progress.trails, &progress.sent);
        if !has_moved && (is_fresh || is_waiting) {
            return Ok(());
        }
        (checkpoint.current, checkpoint.updated) = (progress, Some(Time::now()));
        checkpoint.save(self.home, &self.launch.program)
    }
}

impl Shared {
    fn answer(&self, request: GroupRequest, kind: ProgramKind) -> Result<serde_json::Value> {
        match request {
            GroupRequest::Status => {
                let status = self.status.lock().clone();
                return Ok(json!(Status { stages: meter::readings(), ..status }));
            }
            GroupRequest::Stats { reset } => {
                let mut statistics = self.statistics.lock();
                if reset {
                    statistics.reset_latest(Time::now());
                }
                return Ok(json!(statistics.report(Time::now())));
            }
            GroupRequest::Warnings => return Ok(json!(log::first_warnings())),
            GroupRequest::Report => self.report_statistics(),
            GroupRequest::Rollover if self.publishes.load(Ordering::Relaxed) => self.await_rollover()?,
            GroupRequest::PoolBytes(bytes) => *self.pool_bytes.lock() = Some(bytes),
            GroupRequest::Errand(Errand::Servers(_)) if self.publishes.load(Ordering::Relaxed) => {
                bail!("its target has no tables, and takes records in one stream")
            }
            GroupRequest::Errand(_) if self.publishes.load(Ordering::Relaxed) => {
                bail!("its target has no tables, and so no conflicts and no error queue")
            }
            GroupRequest::Rollover => {
                ensure!(kind == ProgramKind::Extract, "only an extract has a trail to roll over");
                self.wants_rollover.store(true, Ordering::Relaxed);
            }
            GroupRequest::Suspend(wanted) => self.status.lock().suspended = wanted,
            GroupRequest::Errand(errand) => return self.await_errand(errand).map(|attempts| json!(attempts)),
        }
        Ok(json!(null))
    }

    fn await_rollover(&self) -> Result<()> {
        self.wants_rollover.store(true, Ordering::Relaxed);
        let asked = Instant::now();
        while self.wants_rollover.load(Ordering::Relaxed) {
            ensure!(asked.elapsed() < ROLLOVER_PATIENCE, "it is busy, and will roll over as soon as it can");
            std::thread::sleep(NAP / 10);
        }
        Ok(())
    }

    fn await_errand(&self, errand: Errand) -> Result<Vec<Attempt>> {
        let (_turn, (sender, receiver)) = (self.turn.lock(), mpsc::channel());
        *self.errand.lock() = Some((errand, sender));
        loop {
            match receiver.recv_timeout(NAP) {
                Ok(attempts) => return Ok(attempts),
                Err(RecvTimeoutError::Disconnected) => {
                    bail!("the replicat was interrupted while at it; see its report, and INFO ERRORS")
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            let waiting = self.status.lock().waiting.clone();
            if let Some(waiting) = waiting.filter(|_| self.errand.lock().take().is_some()) {
                bail!("nothing was done, since the replicat is waiting: {}", waiting.cause);
            }
        }
    }

    fn report_statistics(&self) {
        let report = self.statistics.lock().report(Time::now());
        log::report(format_args!("\n{}", Layout::ALL.render(&report)));
    }
}
