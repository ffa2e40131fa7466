//! The trails of one extract, and which changes go into which.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use foldhash::HashMap;

use crate::home::log;
use crate::home::registry::{Extract, Registry};
use crate::job::Job;
use crate::lcr::schema::SchemaChange;
use crate::lcr::{Change, Lcr, Mark, Op, Time, Transaction};
use crate::metrics::{Flow, Tally};
use crate::rules::Selection;
use crate::trail::{Options, Syncer, Writer};

/// How soon after another an idle mark is written: for a transaction with nothing for this trail,
/// which WAIT may be waiting on, and for a source that merely moved on.
const COMMIT_MARK_INTERVAL: Duration = Duration::from_millis(20);
const IDLE_MARK_INTERVAL: Duration = Duration::from_secs(1);

struct Output {
    name: String,
    writer: Writer,
    selection: Selection,
    /// By table id: the flow's number and the operations left out, or `None` if no rule takes it.
    tables: HashMap<u64, Option<(usize, Vec<Op>)>>,
    has_begun: bool,
    /// A mark that the source has reached with nothing for this trail, and when to write it.
    idle: Option<(Mark, Time, Instant)>,
    marked_idle: Instant,
}

impl Output {
    #[inline]
    fn append(&mut self, transaction: Option<Transaction>, change: &Change<'_>) -> Result<()> {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.writer.append(&Lcr::Begin(transaction.unwrap_or_default()))?;
        }
        self.writer.append(&Lcr::Change(*change))
    }
}

pub struct Outputs<'a> {
    job: &'a Job<'a>,
    outputs: Vec<Output>,
    transaction: Option<Transaction>,
    /// The time of the last commit or idle mark since the status was updated, and which it was.
    reached: Option<(Time, bool)>,
    flows: Vec<Flow>,
    tally: Tally,
}

impl<'a> Outputs<'a> {
    pub fn open(job: &'a Job<'a>, extract: &Extract) -> Result<Self> {
        let (group, settings) = (&job.group.name, &job.settings);
        for name in settings.trails.iter().map(|typed| job.home.trail_name(typed)) {
            ensure!(
                extract.trails.contains_key(&name),
                "the trail {name} is not added yet. Run: ADD EXTTRAIL {name}, EXTRACT {group}"
            );
        }
        let durable = job.durable_progress();
        let reached = durable.mark.filter(|mark| mark.position.epoch == extract.capture.start.position.epoch);
        let mut outputs = Vec::new();
        for (name, megabytes) in &extract.trails {
            let rules = settings.rules_of_trail(job.home, name);
            ensure!(
                !rules.is_empty(),
                "no TABLE statement follows an EXTTRAIL {name} in the parameter file. Add one, or run: DELETE EXTTRAIL {name}"
            );
            // A trail that is new to the group joins where the others are.
            let joins_at = reached.as_ref().filter(|_| !durable.trails.contains_key(name));
            let options = Options {
                source: extract.capture.source.clone(),
                start: joins_at.unwrap_or(&extract.capture.start).clone(),
                file_bytes: megabytes << 20,
                past_damage: extract.rollover,
            };
            let writer = Writer::open(&job.home.trail(name), options)?;
            ensure!(
                reached.as_ref().is_none_or(|reached| writer.mark().position >= reached.position),
                "the trail {name} has lost changes that the source has already let go. Put its files back, or see \
                 \"Starting afresh\" in the manual"
            );
            let selection =
                Selection::new(&rules, &settings.excludes, &extract.capture.source.default_schema);
            let (tables, marked_idle) = (HashMap::default(), Instant::now());
            outputs.push(Output {
                name: name.clone(),
                writer,
                selection,
                tables,
                has_begun: false,
                idle: None,
                marked_idle,
            });
        }
        if extract.rollover {
            Registry::edit(job.home, |registry| {
                registry.extract_mut(group).map(|extract| extract.rollover = false)
            })?;
        }
        Ok(Self {
            job,
            outputs,
            transaction: None,
            reached: None,
            flows: Vec::new(),
            tally: Tally::default(),
        })
    }

    pub fn syncers(&self) -> Vec<(String, Syncer)> {
        self.outputs.iter().map(|output| (output.name.clone(), output.writer.syncer())).collect()
    }

    /// Voids an unfinished transaction, and returns the mark that capture must resume from.
    pub fn restart(&mut self) -> Result<Mark> {
        self.transaction = None;
        self.tally.drop_transaction();
        for output in &mut self.outputs {
            output.has_begun = false;
            output.writer.restart()?;
        }
        self.write_idle_marks()?;
        self.publish(false)?;
        Ok(self.least_mark())
    }

    pub fn are_level(&self) -> bool {
        self.outputs.windows(2).all(|pair| pair[0].writer.mark().position == pair[1].writer.mark().position)
    }

    fn least_mark(&self) -> Mark {
        self.outputs
            .iter()
            .map(|output| output.writer.mark())
            .min_by_key(|mark| mark.position)
            .cloned()
            .unwrap_or_default()
    }

    #[inline]
    pub fn take(&mut self, lcr: &Lcr<'_>) -> Result<()> {
        let (position, token, time, interval) = match *lcr {
            Lcr::Begin(transaction) => {
                self.transaction = Some(transaction);
                return Ok(());
            }
            Lcr::Change(change) if change.op == Op::Ddl => return self.schema_change(&change),
            Lcr::Change(change) => return self.change(&change),
            Lcr::Commit { position, token } => (
                position,
                token,
                self.transaction.take().unwrap_or_default().commit_time,
                COMMIT_MARK_INTERVAL,
            ),
            Lcr::Idle { position, token, time } => (position, token, time, IDLE_MARK_INTERVAL),
        };
        let mut was_written = false;
        for output in &mut self.outputs {
            if std::mem::take(&mut output.has_begun) {
                (output.idle, was_written) = (None, true);
                output.writer.append(lcr)?;
            } else if position > output.writer.mark().position {
                let due = output
                    .idle
                    .iter()
                    .map(|(.., due)| *due)
                    .fold(output.marked_idle + interval, Instant::min);
                output.idle = Some((Mark { position, token: token.to_vec() }, time, due));
            }
        }
        self.tally.end_transaction();
        self.reached = Some((time, was_written || self.reached.is_some_and(|(_, was_written)| was_written)));
        Ok(())
    }

    #[inline]
    fn change(&mut self, change: &Change<'_>) -> Result<()> {
        for output in self.outputs.iter_mut().filter(|output| change.position > output.writer.mark().position)
        {
            let taken = output.tables.entry(change.table.id()).or_insert_with(|| {
                let (name, rules) = (&change.table.name, output.selection.rules_for(&change.table.name));
                let ignored = rules.first()?.ignored.clone();
                self.flows.push(Flow {
                    trail: Some(output.name.clone()),
                    source: name.clone(),
                    target: name.clone(),
                });
                Some((self.flows.len() - 1, ignored))
            });
            let Some((flow, ignored)) = taken else { continue };
            let is_ignored = ignored.contains(&change.op);
            self.tally.count(*flow, change.op, is_ignored);
            if is_ignored {
                continue;
            }
            output.append(self.transaction, change)?;
        }
        Ok(())
    }

    /// Each trail gets the part of it that concerns its tables.
    fn schema_change(&mut self, record: &Change<'_>) -> Result<()> {
        let (whole, clauses) =
            (SchemaChange::of(record)?, self.job.settings.ddl.as_deref().unwrap_or_default());
        // With several trails, the source may have been sending a partition to another all along.
        let partitions_are_sent = self.outputs.len() == 1;
        for output in self.outputs.iter_mut().filter(|output| record.position > output.writer.mark().position)
        {
            let mut change = whole.clone();
            let left_out = output.selection.narrow(clauses, &mut change, partitions_are_sent);
            left_out.iter().for_each(|sentence| log::event(log::NOTICE, sentence));
            if !change.is_empty() {
                output.append(self.transaction, &change.record(record.position, &mut Vec::new())?)?;
            }
        }
        Ok(())
    }

    /// How long until an idle mark is due, if one is waiting.
    pub fn until_idle_mark(&self) -> Option<Duration> {
        let waiting =
            self.outputs.iter().filter(|output| !output.has_begun).filter_map(|output| output.idle.as_ref());
        waiting.map(|(.., due)| due.saturating_duration_since(Instant::now())).min()
    }

    pub fn write_idle_marks(&mut self) -> Result<()> {
        for output in self.outputs.iter_mut().filter(|output| !output.has_begun) {
            if let Some((mark, time, _)) = output.idle.take() {
                output.writer.append(&Lcr::Idle { position: mark.position, token: &mark.token, time })?;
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
        self.tally.take().for_each(|(flow, counts)| self.job.count(&self.flows[flow], counts));
        self.outputs.iter_mut().try_for_each(|output| output.writer.publish_marks())?;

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
            self.outputs.iter().map(|output| (output.name.clone(), output.writer.end())).collect();
        Ok(())
    }

    pub fn roll(&mut self) -> Result<()> {
        self.outputs.iter_mut().try_for_each(|output| output.writer.roll())
    }

    pub fn close(self) -> Result<()> {
        self.outputs.into_iter().try_for_each(|output| output.writer.close())
    }
}
