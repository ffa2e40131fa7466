//! The extract: captures a source's committed changes into trails.
//!
//! One thread moves changes from the source into the trails and publishes them. Another syncs the
//! trails, and only what it has made safe is acknowledged to the source. Each remote trail has a
//! thread that sends it.

mod depot;
mod forwarding;
mod outputs;
mod pump;
mod sender;
mod sieve;
mod sites;
mod sync;
mod tables;
mod trail;
mod transactions;

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::engine::{Capture, CaptureSpec, Fault};
use crate::faults;
use crate::home::registry::Extract;
use crate::home::{Home, log};
use crate::job::{self, Job, Launch};
use crate::lcr::{Position, Time};
use crate::metrics::meter::{self, Meter};
use crate::metrics::stages::{Stage, State};
use crate::params::Event;
use crate::rules::Selection;
use crate::trail::{Header, Location};
use outputs::Outputs;
use pump::Pump;
pub use sieve::{Ledger, Pen, Sieve};
use sync::SafePoint;
use tables::Tables;

/// The longest that the extract goes without looking at requests to stop, roll or suspend.
const PATIENCE: Duration = Duration::from_millis(100);
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(50);
/// With more lag than this, a source that sends nothing is not idle but slow.
const BEHIND: Duration = Duration::from_secs(2);
const TRIM_INTERVAL: Duration = Duration::from_secs(2);

pub fn run(home: &Home, launch: &Launch) -> Result<()> {
    job::run(home, launch, |job| {
        let extract = job.group.extract().context("the group is not an extract")?;
        ensure!(
            extract.reads_tables || !job.settings.source_is_table,
            "{0} was added to capture changes. Take SOURCEISTABLE out of its file, or DELETE it and run: ADD EXTRACT {0}, SOURCEISTABLE",
            job.group.name
        );
        outputs::check_trails(job, extract)?;
        sites::serve(job, extract, || write_epochs(job, extract))
    })
}

fn write_epochs(job: &Job<'_>, extract: &Extract) -> Result<()> {
    let Some(input) = &extract.input else { return write_trails(job, extract).map(drop) };
    let mut header = pump::await_header(job, extract, input)?;
    while let Some(first) = header {
        header = write_trails(job, &pump::adopt(extract, &first))?.filter(|_| !job.life.must_stop());
    }
    Ok(())
}

/// What a pump tells beside its changes: where it reads, and the first file of the next epoch once it has met that.
#[derive(Default)]
struct Reading {
    location: Cell<Option<Location>>,
    next_epoch: Cell<Option<Header>>,
}

/// For one epoch. Returns the first file of the next, if a pump has come to one.
fn write_trails(job: &Job<'_>, extract: &Extract) -> Result<Option<Header>> {
    let (reading, mut next_epoch) = (Reading::default(), None);
    let mut outputs = Outputs::open(job, extract, &reading.location)?;
    outputs.mind_level(false);
    let mut watch = transactions::Watch::default();
    let safe = SafePoint::new(job, outputs.syncers());
    let stage = Meter::new(Stage::Capture, "");
    let _adopted = stage.clone().adopt();
    safe.keep_syncing(|| {
        job.keep_connected(|| {
            loop {
                let goes_on = match session(job, extract, &mut outputs, &safe, &reading, &mut watch, &stage) {
                    Err(error) if !Fault::is_transient(&error) => return Err(error),
                    // A replicat holds locks in its target for as long as a large transaction is open.
                    ended => outputs.restart().and(ended)?,
                };
                next_epoch = reading.next_epoch.take();
                if !goes_on || next_epoch.is_some() {
                    return Ok(());
                }
            }
        })
    })?;
    outputs.close()?;
    safe.sync().map(|()| next_epoch)
}

/// Returns whether another session is to follow.
fn session(
    job: &Job<'_>,
    extract: &Extract,
    outputs: &mut Outputs<'_>,
    safe: &SafePoint<'_>,
    reading: &Reading,
    watch: &mut transactions::Watch,
    stage: &Meter,
) -> Result<bool> {
    stage.mean_by_asking(State::Source);
    let resume = outputs.restart()?;
    let selection = Selection::of(&job.settings, &extract.capture.source);
    let spec = CaptureSpec {
        registration: &extract.capture,
        resume: &resume,
        is_level: outputs.are_level(),
        selection: &selection,
        transactions: &job.settings.transactions,
    };
    let mut capture: Box<dyn Capture + '_> = match &extract.input {
        Some(input) => Box::new(Pump::open(job, input, &resume, &reading.location, &reading.next_epoch)?),
        None if extract.reads_tables => Box::new(Tables::open(job, &spec)?),
        None => job.database.capture(&spec)?,
    };
    job.status().details = capture.details();
    sites::await_verdicts(job);
    if !job.life.must_stop() {
        job.connected();
    }

    let (mut has_more, mut is_suspended, mut kept_house) = (true, job.status().suspended, Instant::now());
    let (mut last, mut has_paused, mut is_late, mut trimmed) = (None::<Position>, false, false, kept_house);
    while !job.life.must_stop()
        && !capture.is_finished()
        && !capture.is_interrupted()
        && outputs.halt.is_none()
    {
        let was_suspended = is_suspended;
        if is_suspended {
            meter::sleep(State::Idle, HOUSEKEEPING_INTERVAL);
        } else if outputs.is_full() {
            if !std::mem::replace(&mut has_paused, true) {
                log::event(
                    log::ATTENTION,
                    "The pool is full, so capture pauses whenever its readers are behind; see INFO POOL.",
                );
            }
            has_more = true;
            meter::sleep(State::FlowControl, HOUSEKEEPING_INTERVAL);
        } else {
            let patience = if has_more {
                Duration::ZERO
            } else {
                outputs.until_idle_mark().unwrap_or(PATIENCE).min(PATIENCE)
            };
            let is_behind = is_late || capture.has_backlog() || outputs.is_in_transaction();
            stage.mean_by_asking(if is_behind { State::Source } else { State::Idle });
            has_more = capture.pump(
                &mut |lcr| {
                    watch.see(job, lcr);
                    outputs.take(lcr)
                },
                patience,
            )?;
        }
        let is_due = kept_house.elapsed() >= HOUSEKEEPING_INTERVAL;
        if !has_more || is_due {
            outputs.publish(!has_more && !capture.has_backlog())?;
        }
        if !has_more && !was_suspended && !outputs.is_in_transaction() {
            capture.level().into_iter().for_each(|time| outputs.beat(time));
        }
        if is_due {
            is_late = stage.lag() > BEHIND;
            kept_house = Instant::now();
            if !has_more && trimmed.elapsed() >= TRIM_INTERVAL {
                trimmed = kept_house;
                outputs.rest();
                job::trim_heap();
            }
            watch.look(job, &*capture);
            is_suspended = keep_house(job, outputs, &mut *capture, safe)?;
            if last.is_none()
                && job.settings.end.is_some_and(|end| Time::now() > end)
                && !extract.reads_tables
            {
                last = Some(job.last_committed()?);
            }
            if job.status().at_end && last.is_some_and(|last| outputs.least_mark().position >= last) {
                log::event(log::EVENT, "Stopping, since all that was committed by the END is in the trail.");
                outputs.halt = Some(Event::Stop);
            }
        }
    }
    outputs.write_idle_marks()?;
    outputs.publish(true)?;
    outputs.mind_level(capture.is_finished());
    safe.sync()?;
    safe.latest().iter().for_each(|safe| capture.acknowledge(safe));
    let goes_on = outputs.halt.map_or(capture.is_interrupted(), |halt| halt == Event::Suspend);
    job.status().suspended |= outputs.halt == Some(Event::Suspend);
    capture.close();
    Ok(goes_on && !job.life.must_stop())
}

/// Returns whether the group is suspended.
fn keep_house(
    job: &Job<'_>,
    outputs: &mut Outputs<'_>,
    capture: &mut dyn Capture,
    safe: &SafePoint<'_>,
) -> Result<bool> {
    if let Some(safe) = safe.latest() {
        faults::pass("acknowledge")?;
        capture.acknowledge(&safe);
        faults::pass("acknowledged")?;
    }
    if job.take_rollover_request() {
        outputs.roll()?;
    }
    job.pool_bytes().into_iter().for_each(|bytes| outputs.resize_pools(bytes));
    let is_full = outputs.is_full();
    safe.note(outputs.take_written(), is_full);
    let mut status = job.status();
    status.source_log = capture.source_log();
    status.details = capture.details();
    status
        .details
        .extend(is_full.then(|| ("Flow Control".into(), "paused until readers free the pool".into())));
    Ok(status.suspended)
}
