//! The extract: captures a source's committed changes into trails.
//!
//! One thread moves changes from the source into the trails and publishes them. Another syncs the
//! trails, and only what it has made safe is acknowledged to the source.

mod outputs;
mod sync;
mod tables;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::engine::{Capture, CaptureSpec, Fault};
use crate::home::Home;
use crate::home::registry::Extract;
use crate::job::{self, Job, Launch};
use crate::rules::Selection;
use outputs::Outputs;
use sync::SafePoint;
use tables::Tables;

/// The longest that the extract goes without looking at requests to stop, roll or suspend.
const PATIENCE: Duration = Duration::from_millis(100);
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(50);

pub fn run(home: &Home, launch: &Launch) -> Result<()> {
    job::run(home, launch, |job| {
        let extract = job.group.extract().context("the group is not an extract")?;
        ensure!(
            extract.reads_tables || !job.settings.source_is_table,
            "{0} was added to capture changes. Take SOURCEISTABLE out of its file, or DELETE it and run: ADD EXTRACT {0}, SOURCEISTABLE",
            job.group.name
        );
        let mut outputs = Outputs::open(job, extract)?;
        let safe = SafePoint::new(job, outputs.syncers());
        safe.keep_syncing(|| {
            job.keep_connected(|| match session(job, extract, &mut outputs, &safe) {
                Err(error) if !Fault::is_transient(&error) => Err(error),
                // A replicat holds locks in its target for as long as a large transaction is open.
                ended => outputs.restart().and(ended),
            })
        })?;
        outputs.close()?;
        safe.sync().map(drop)
    })
}

fn session(job: &Job<'_>, extract: &Extract, outputs: &mut Outputs<'_>, safe: &SafePoint<'_>) -> Result<()> {
    let resume = outputs.restart()?;
    let selection = Selection::of(&job.settings, &extract.capture.source.default_schema);
    let spec = CaptureSpec {
        registration: &extract.capture,
        resume: &resume,
        is_level: outputs.are_level(),
        selection: &selection,
    };
    let mut capture = if extract.reads_tables {
        Box::new(Tables::open(job, &spec)?)
    } else {
        job.database.capture(&spec)?
    };
    job.status().details = capture.details();
    job.connected();

    let (mut has_more, mut is_suspended, mut kept_house) = (true, false, Instant::now());
    while !job.life.must_stop() && !capture.is_finished() {
        if is_suspended {
            std::thread::sleep(HOUSEKEEPING_INTERVAL);
        } else {
            let patience = if has_more {
                Duration::ZERO
            } else {
                outputs.until_idle_mark().unwrap_or(PATIENCE).min(PATIENCE)
            };
            has_more = capture.pump(&mut |lcr| outputs.take(lcr), patience)?;
        }
        let is_due = kept_house.elapsed() >= HOUSEKEEPING_INTERVAL;
        if !has_more || is_due {
            outputs.publish(!has_more)?;
        }
        if is_due {
            kept_house = Instant::now();
            is_suspended = keep_house(job, outputs, &mut *capture, safe)?;
        }
    }
    outputs.write_idle_marks()?;
    outputs.publish(true)?;
    capture.acknowledge(&safe.sync()?);
    capture.close();
    Ok(())
}

/// Returns whether the group is suspended.
fn keep_house(
    job: &Job<'_>,
    outputs: &mut Outputs<'_>,
    capture: &mut dyn Capture,
    safe: &SafePoint<'_>,
) -> Result<bool> {
    if let Some(safe) = safe.latest() {
        capture.acknowledge(&safe);
    }
    if job.take_rollover_request() {
        outputs.roll()?;
    }
    let mut status = job.status();
    status.details = capture.details();
    Ok(status.suspended)
}
