//! The trails of one extract: which transactions reach them, and the marks between those.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;

use super::sieve::Ledger;
use super::trail::Output;
use crate::home::registry::{Extract, Registry};
use crate::home::{log, peer};
use crate::job::Job;
use crate::lcr::schema::SchemaChange;
use crate::lcr::{Change, Lcr, Mark, Op, Position, Time, Transaction};
use crate::metrics::meter::{self, Counter};
use crate::metrics::stages::Volume;
use crate::params::{DdlClause, Event};
use crate::rules::exit::Exit;
use crate::rules::{Context, Events, Selection, Surroundings};
use crate::trail::{Location, Options, Syncer, Writer};

/// How soon after another an idle mark is written: for a transaction with nothing for this trail,
/// which WAIT may be waiting on, and for a source that merely moved on.
const COMMIT_MARK_INTERVAL: Duration = Duration::from_millis(20);
const IDLE_MARK_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two heartbeats.
const BEAT_INTERVAL_US: i64 = 900_000;
/// Small, since a file of an outbox is deleted only once the other home has all of it.
const OUTBOX_FILE_BYTES: u64 = 16 << 20;

pub struct Outputs<'a> {
    job: &'a Job<'a>,
    is_pump: bool,
    outputs: Vec<Output>,
    ledger: Ledger,
    surroundings: Surroundings,
    /// Where a pump is in the trail that it reads.
    location: &'a Cell<Option<Location>>,
    exit: Option<Exit>,
    /// By table id, whether any trail takes it.
    taken: HashMap<u64, bool>,
    begin: Option<Time>,
    transaction: Option<Transaction>,
    /// The time of the last commit or idle mark since the status was updated, and which it was.
    reached: Option<(Time, bool)>,
    /// What has come from the source.
    taken_in: Counter,
    /// The source's time up to which the trails lack nothing.
    level: Option<Time>,
    /// A STOP or a SUSPEND is due. Nothing more is taken until `restart`, so the source sends it again.
    pub halt: Option<Event>,
}

/// Fails unless the parameter file and the ADD commands name the same trails.
pub fn check_trails(job: &Job<'_>, extract: &Extract) -> Result<()> {
    let (group, settings) = (&job.group.name, &job.settings);
    let names: Vec<String> = settings.trails.iter().map(|typed| job.home.trail_name(typed)).collect();
    let spelled = |name: &str| {
        peer::destination(name).map_or(format!("EXTTRAIL {name}"), |name| format!("RMTTRAIL {name}"))
    };
    if let Some(name) = names.iter().find(|name| !extract.trails.contains_key(*name)) {
        bail!(
            "the trail {} is not added yet. Run: ADD {}, EXTRACT {group}",
            peer::shown(name),
            spelled(name)
        );
    }
    let queues = settings.queues.iter().filter(|rule| !rule.excludes).map(|rule| rule.trail);
    let used: Vec<&String> =
        settings.rules.iter().map(|rule| rule.trail).chain(queues).map(|place| &names[place]).collect();
    if let Some(name) = extract.trails.keys().find(|name| !used.contains(name)).map(|name| spelled(name)) {
        bail!("no TABLE statement follows an {name} in the parameter file. Add one, or run: DELETE {name}");
    }
    Ok(())
}

/// The name of the key that ENCRYPTTRAIL has given a trail.
pub fn key_of(job: &Job<'_>, trail: &str) -> Option<String> {
    let mut keys = job.settings.network.keys.iter();
    keys.find(|(typed, _)| job.home.trail_name(typed) == trail).map(|(_, key)| key.clone())
}

pub fn is_in_memory(job: &Job<'_>, trail: &str) -> bool {
    job.settings.pools.trails.iter().any(|typed| job.home.trail_name(typed) == trail)
}

fn takes(known: &mut HashMap<u64, bool>, outputs: &[Output], change: &Change<'_>) -> bool {
    *known
        .entry(change.table.id())
        .or_insert_with(|| outputs.iter().any(|output| output.sieve.selection.takes(&change.table.name)))
}

/// Gives a change to each trail that does not have it yet.
#[inline]
fn write(
    outputs: &mut [Output],
    change: &Change<'_>,
    is_left_out: bool,
    context: Context<'_>,
    ledger: &mut Ledger,
) -> Result<()> {
    let is_left_out = is_left_out || ledger.events.ignores_rest;
    let mut due = outputs.iter_mut().filter(|output| change.position > output.position());
    due.try_for_each(|output| output.sieve.change(change, is_left_out, context, ledger, &mut output.pen))
}

impl<'a> Outputs<'a> {
    pub fn open(job: &'a Job<'a>, extract: &Extract, location: &'a Cell<Option<Location>>) -> Result<Self> {
        let (group, settings) = (&job.group.name, &job.settings);
        let durable = job.durable_progress();
        let reached = durable.mark.filter(|mark| mark.position.epoch == extract.capture.start.position.epoch);
        let input = extract.input.as_ref();
        let newest = input.and_then(|input| job.home.trail(&input.trail).newest_header().ok().flatten());
        let (mut outputs, inherited) =
            (Vec::new(), newest.and_then(|header| header.secrecy).map(|secrecy| secrecy.key));
        for (name, megabytes) in &extract.trails {
            // A trail that is new to the group joins where the others are.
            let joins_at = reached.as_ref().filter(|_| !durable.trails.contains_key(name));
            // One that was forwarded so far goes on from what the other home has.
            let sent = durable
                .sent
                .get(name)
                .filter(|_| extract.input.is_some() && !durable.trails.contains_key(name));
            let sent = sent.map(|sent| Mark { position: sent.position, token: Vec::new() });
            let is_outbox = peer::destination(name).is_some();
            let options = Options {
                source: extract.capture.source.clone(),
                start: sent.as_ref().or(joins_at).unwrap_or(&extract.capture.start).clone(),
                file_bytes: if is_outbox { OUTBOX_FILE_BYTES } else { u64::MAX }.min(megabytes << 20),
                key: key_of(job, name).or(inherited.clone()),
                past_damage: extract.rollover,
                memory: is_in_memory(job, name).then(|| settings.pools.pooling().of(job.home, name)),
            };
            let writer = Writer::open(&job.home.trail(name), options)?;
            ensure!(
                reached.as_ref().is_none_or(|reached| writer.mark().position >= reached.position),
                "the trail {name} has lost changes that the source has already let go. Put its files back, or see \
                 \"Starting afresh\" in the manual"
            );
            let selection = Selection::of_trail(settings, job.home, name, &extract.capture.source);
            if selection.rules.is_empty() && selection.queues.is_empty() {
                let database = &extract.capture.source.database;
                log::event(
                    log::ATTENTION,
                    format_args!(
                        "No TABLE statement of {} is for the database {database}.",
                        peer::shown(name)
                    ),
                );
            }
            outputs.push(Output::new(name, writer, selection));
        }
        if extract.rollover {
            Registry::edit(job.home, |registry| {
                registry.extract_mut(group).map(|extract| extract.rollover = false)
            })?;
        }
        Ok(Self {
            job,
            is_pump: input.is_some(),
            outputs,
            ledger: Ledger { is_loading: extract.reads_tables, ..Ledger::default() },
            surroundings: Surroundings::of(job.home, settings, input.map(|input| &*input.trail))?
                .reading(&extract.capture.source),
            location,
            exit: Exit::start(job.home, settings)?,
            taken: HashMap::default(),
            begin: settings.begin.max(input.and_then(|input| input.begin)),
            transaction: None,
            reached: None,
            taken_in: Counter::default(),
            level: None,
            halt: None,
        })
    }

    pub fn syncers(&self) -> Vec<(String, Syncer)> {
        self.outputs.iter().map(|output| (output.name.clone(), output.pen.writer.syncer())).collect()
    }

    /// Voids an unfinished transaction, and returns the mark that capture must resume from.
    pub fn restart(&mut self) -> Result<Mark> {
        (self.transaction, self.halt, self.ledger.events) = (None, None, Events::default());
        self.ledger.tally.drop_transaction();
        self.exit.iter_mut().for_each(Exit::forget);
        for output in &mut self.outputs {
            output.pen.has_begun = false;
            output.pen.writer.restart()?;
        }
        self.write_idle_marks()?;
        self.publish(false)?;
        Ok(self.least_mark())
    }

    pub fn is_full(&self) -> bool {
        // Each is asked, since each keeps its own time.
        self.outputs.iter().filter(|output| output.pen.writer.is_full()).count() > 0
    }

    pub fn are_level(&self) -> bool {
        self.outputs.windows(2).all(|pair| pair[0].position() == pair[1].position())
    }

    pub fn least_mark(&self) -> Mark {
        self.outputs
            .iter()
            .map(|output| output.pen.writer.mark())
            .min_by_key(|mark| mark.position)
            .cloned()
            .unwrap_or_default()
    }

    #[inline]
    pub fn take(&mut self, lcr: &Lcr<'_>) -> Result<()> {
        self.taken_in.see(lcr);
        let (position, token, time, interval) = match *lcr {
            _ if self.halt.is_some() => return Ok(()),
            Lcr::Begin(transaction)
                if self.job.settings.end.is_some_and(|end| transaction.commit_time > end) =>
            {
                log::event(log::EVENT, "Stopping, since the next transaction was committed after the END.");
                self.halt = Some(Event::Stop);
                return Ok(());
            }
            Lcr::Begin(transaction) => {
                self.transaction = Some(transaction);
                return Ok(());
            }
            Lcr::Change(change) => return self.change(&change).map_err(|error| self.failed(error)),
            Lcr::Commit { position, token } => {
                self.hear_exit(Some(position)).map_err(|error| self.failed(error))?;
                (
                    position,
                    token,
                    self.transaction.take().unwrap_or_default().commit_time,
                    COMMIT_MARK_INTERVAL,
                )
            }
            // The extract before it has paced them already.
            Lcr::Idle { position, token, time } if self.is_pump => {
                (position, token, time, COMMIT_MARK_INTERVAL)
            }
            Lcr::Idle { position, token, time } => (position, token, time, IDLE_MARK_INTERVAL),
        };
        let mut was_written = false;
        for output in &mut self.outputs {
            if std::mem::take(&mut output.pen.has_begun) {
                (output.idle, was_written) = (None, true);
                output.pen.writer.append(lcr)?;
            } else if position > output.position() {
                let due = output
                    .idle
                    .iter()
                    .map(|(.., due)| *due)
                    .fold(output.marked_idle + interval, Instant::min);
                output.idle = Some((Mark { position, token: token.to_vec() }, time, due));
            }
        }
        self.ledger.tally.end_transaction();
        self.reached = Some((time, was_written || self.reached.is_some_and(|(_, was_written)| was_written)));
        for event in self.ledger.events.end() {
            match event {
                Event::Rollover => self.write_idle_marks().and_then(|()| self.roll())?,
                Event::Report => self.publish(false).map(|()| self.job.report_statistics())?,
                _ => self.halt = self.halt.filter(|halt| *halt == Event::Stop).or(Some(event)),
            }
        }
        Ok(())
    }

    /// The transactions before one that a rule cannot deal with are good, and readers get them.
    fn failed(&mut self, error: anyhow::Error) -> anyhow::Error {
        let is_sound = self.outputs.iter().all(|output| !output.pen.has_failed);
        is_sound.then(|| self.restart()).and_then(Result::err).unwrap_or(error)
    }

    #[inline]
    fn change(&mut self, change: &Change<'_>) -> Result<()> {
        let (transaction, settings) = (self.transaction.unwrap_or_default(), &self.job.settings);
        let context =
            Context { surroundings: &self.surroundings, transaction, location: self.location.get() };
        if self.begin.is_some_and(|begin| transaction.commit_time < begin) {
            return Ok(());
        }
        let is_left_out = !settings.tags.passes(change.tag, !self.is_pump);
        match (change.op, &mut self.exit) {
            (Op::Ddl, _) => self.hear_exit(None).and_then(|()| self.schema_change(change)),
            (_, None) => write(&mut self.outputs, change, is_left_out, context, &mut self.ledger),
            (Op::Create | Op::Message, _) => {
                self.hear_exit(None)?;
                let context =
                    Context { surroundings: &self.surroundings, transaction, location: self.location.get() };
                write(&mut self.outputs, change, is_left_out, context, &mut self.ledger)
            }
            (_, Some(exit)) => {
                let is_new = self.outputs.iter().any(|output| change.position > output.position());
                if is_new && takes(&mut self.taken, &self.outputs, change) && exit.push(change, &context) {
                    self.hear_exit(None)
                } else {
                    Ok(())
                }
            }
        }
    }

    #[inline]
    fn hear_exit(&mut self, commit: Option<Position>) -> Result<()> {
        let Some(exit) = &mut self.exit else { return Ok(()) };
        let context = Context {
            surroundings: &self.surroundings,
            transaction: self.transaction.unwrap_or_default(),
            location: self.location.get(),
        };
        exit.answers(commit, &context, &mut |change| {
            ensure!(
                takes(&mut self.taken, &self.outputs, change),
                "the USEREXIT has written a change to {}, which no TABLE statement takes",
                change.table.name
            );
            write(
                &mut self.outputs,
                change,
                !self.job.settings.tags.passes(change.tag, !self.is_pump),
                context,
                &mut self.ledger,
            )
        })
    }

    fn schema_change(&mut self, record: &Change<'_>) -> Result<()> {
        let usual: &[DdlClause] = if self.is_pump { &[DdlClause::MAPPED] } else { &[] };
        let (whole, clauses) = (SchemaChange::of(record)?, self.job.settings.ddl.as_deref().unwrap_or(usual));
        if self.ledger.events.ignores_rest || !self.job.settings.tags.passes(record.tag, !self.is_pump) {
            return Ok(());
        }
        // With several trails, the source may have been sending a partition to another all along.
        let partitions_are_sent = self.outputs.len() == 1 && !self.is_pump;
        let mut due = self.outputs.iter_mut().filter(|output| record.position > output.position());
        due.try_for_each(|output| {
            output.sieve.schema_change(
                whole.clone(),
                record,
                clauses,
                partitions_are_sent,
                self.transaction.unwrap_or_default(),
                &mut output.pen,
            )
        })
    }

    /// How long until an idle mark is due, if one is waiting.
    pub fn until_idle_mark(&self) -> Option<Duration> {
        let waiting = self
            .outputs
            .iter()
            .filter(|output| !output.pen.has_begun)
            .filter_map(|output| output.idle.as_ref());
        waiting.map(|(.., due)| due.saturating_duration_since(Instant::now())).min()
    }

    pub fn write_idle_marks(&mut self) -> Result<()> {
        for output in self.outputs.iter_mut().filter(|output| !output.pen.has_begun) {
            if let Some((mark, time, _)) = output.idle.take() {
                output.pen.writer.append(&Lcr::Idle { position: mark.position, token: &mark.token, time })?;
                output.marked_idle = Instant::now();
            }
        }
        Ok(())
    }

    /// Lets readers have every transaction that has ended, and brings the status up to date.
    pub fn publish(&mut self, is_source_dry: bool) -> Result<()> {
        if self.until_idle_mark() == Some(Duration::ZERO) {
            self.write_idle_marks()?;
        }
        // Counted first, so that whoever sees a transaction applied also finds it in STATS.
        self.ledger.tally.take().for_each(|(flow, counts)| self.job.count(&self.ledger.flows[flow], counts));
        self.outputs.iter_mut().try_for_each(|output| output.pen.writer.publish_marks())?;
        let passed = self.reached.map(|(time, _)| time).filter(|_| self.is_pump);
        if let Some(time) = self.taken_in.tell().max(passed).filter(|_| self.halt.is_none()) {
            self.set_level(time, false);
        }

        let mut status = self.job.status();
        status.at_end = is_source_dry && self.transaction.is_none();
        match self.reached.take() {
            Some((time, was_written)) => {
                (status.progress.source_time, status.progress.lag_ms) =
                    (Some(time), time.elapsed().as_millis() as u64);
                status.last_record_lag_ms =
                    was_written.then_some(status.progress.lag_ms).or(status.last_record_lag_ms);
            }
            None if status.at_end => status.progress.lag_ms = 0,
            None => {}
        }
        status.progress.mark = Some(self.least_mark());
        status.progress.trails =
            self.outputs.iter().map(|output| (output.name.clone(), output.pen.writer.end())).collect();
        Ok(())
    }

    fn set_level(&mut self, time: Time, wakes: bool) {
        self.level = Some(time);
        meter::reach(time);
        self.outputs.iter().for_each(|output| output.pen.writer.set_level(self.level, wakes));
    }

    /// A trail without a level counts as level. So one gets it before its source has answered, and loses it when it is `complete`.
    pub fn mind_level(&self, is_complete: bool) {
        let known = self.job.status().progress.source_time.unwrap_or(self.job.group.added);
        for writer in self.outputs.iter().map(|output| &output.pen.writer) {
            if is_complete || writer.level().is_none() {
                writer.set_level((!is_complete).then_some(known), true);
            }
        }
    }

    /// After `publish`, for the time up to which the source had no more.
    pub fn beat(&mut self, time: Time) {
        // A clock that is far ahead, be it the source's or ours before it was set back, must not stop the heartbeat.
        if self.halt.is_none()
            && self.level.is_none_or(|level| {
                (time.0 - level.0).abs() >= BEAT_INTERVAL_US && (time > level || level > Time::now())
            })
        {
            self.set_level(time, true);
        }
    }

    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// What has gone to the trails since this was last asked, and how far they have come.
    pub fn take_written(&mut self) -> (Volume, Option<Time>) {
        let mut written = Volume::default();
        self.outputs.iter_mut().for_each(|output| written.add(output.pen.writer.take_volume()));
        (written, self.level)
    }

    pub fn resize_pools(&mut self, bytes: u64) {
        self.outputs.iter_mut().for_each(|output| output.pen.writer.resize_pool(bytes));
    }

    pub fn rest(&mut self) {
        self.outputs.iter_mut().for_each(|output| output.pen.writer.rest());
    }

    pub fn roll(&mut self) -> Result<()> {
        self.outputs.iter_mut().try_for_each(|output| output.pen.writer.roll())
    }

    pub fn close(self) -> Result<()> {
        self.outputs.into_iter().try_for_each(|output| output.pen.writer.close())
    }
}
