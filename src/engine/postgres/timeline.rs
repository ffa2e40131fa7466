//! What a promotion leaves of the log.
//!
//! A promoted standby starts a new timeline where its copy of the log ends, and writes other transactions at the
//! positions after that. `resume` notices if the stream had gone further. A load reads the primary's tables and so may
//! be ahead of the stream; how far each timeline was read in that way is noted in the home.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::connection::Connection;
use super::{Lsn, slot};
use crate::engine::source::START_AFRESH;
use crate::home::Home;
use crate::trail::unless_missing;
use crate::{faults, formats};

/// The first word of each line in the file of loads. A timeline and a position follow.
const FORMAT_VERSION: u32 = 1;

/// Where the server's history left `earlier`, if it was ever on that timeline. Over a replication connection.
pub fn branch_point(replication: &mut Connection, current: u32, earlier: u32) -> Result<Option<Lsn>> {
    if earlier >= current {
        return Ok(None);
    }
    let history = replication.script(&format!("TIMELINE_HISTORY {current}"))?;
    // Each line has a timeline, where it was left, and why.
    let mut lines = history.iter().flat_map(|row| row.text(1).lines()).map(|line| line.split('\t'));
    let found =
        lines.find_map(|mut fields| (fields.next()?.parse() == Ok(earlier)).then(|| fields.next())?);
    found.map(Lsn::parse).transpose()
}

/// Whether no promotion has cut the server's history off from `timeline` before `lsn`.
pub fn includes(replication: &mut Connection, timeline: u32, lsn: Lsn) -> Result<bool> {
    let current = slot::timeline(replication)?;
    Ok(current == timeline || branch_point(replication, current, timeline)? >= Some(lsn))
}

fn path(home: &Home, id: &str) -> PathBuf {
    home.path(format!("dirchk/{id}.loads"))
}

/// To be called before any row of the snapshot reaches a target. Appending lets several loads do so at once.
pub fn note_load(home: &Home, id: &str, timeline: u32, lsn: Lsn) -> Result<()> {
    let (folder, path) = (home.folder("dirchk")?, path(home, id));
    let append = || {
        let mut file = OpenOptions::new().append(true).create(true).open(&path)?;
        // The line begins by ending one that a crash may have torn.
        file.write_all(format!("\n{FORMAT_VERSION} {timeline} {lsn}").as_bytes())?;
        faults::write("note_load")?;
        file.sync_data().and_then(|()| File::open(folder)?.sync_all())?;
        faults::pass("noted_load")
    };
    append().with_context(|| format!("cannot write {}", path.display()))
}

pub fn check_loads(home: &Home, id: &str, primary: &mut Connection) -> Result<()> {
    let path = path(home, id);
    let text = unless_missing(fs::read_to_string(&path))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let parse = |line: &str| {
        let mut words = line.split(' ');
        Some((
            words.next()?.parse::<u32>().ok()?,
            words.next()?.parse::<u32>().ok()?,
            Lsn::parse(words.next()?).ok()?,
        ))
    };
    let mut furthest = BTreeMap::<u32, Lsn>::new();
    // A torn line is of a load that never began.
    for (version, timeline, lsn) in text.lines().filter_map(parse) {
        formats::check_known(version <= FORMAT_VERSION, path.display())?;
        furthest.entry(timeline).and_modify(|known| *known = lsn.max(*known)).or_insert(lsn);
    }
    for (timeline, lsn) in furthest {
        ensure!(
            includes(primary, timeline, lsn)?,
            "a load has read the source as of {lsn} on timeline {timeline}, and this server was promoted or restored \
             without that log, so the target may have rows that the source has lost. {START_AFRESH}"
        );
    }
    Ok(())
}

pub fn forget_loads(home: &Home, id: &str) -> Result<()> {
    let path = path(home, id);
    unless_missing(fs::remove_file(&path)).with_context(|| format!("cannot remove {}", path.display()))
}
