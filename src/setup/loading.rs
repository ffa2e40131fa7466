//! Works out a load from the parameter files of a replicat and its extract.

use anyhow::{Context, Result, ensure};

use super::{lock_stopped, wait};
use crate::engine::{Database, LoadKey};
use crate::home::Home;
use crate::home::process::{self, State};
use crate::home::registry::{Group, Registry, Replicat};
use crate::lcr::Time;
use crate::load::{self, Order, Outcome};
use crate::params::{self, NamePattern};
use crate::rules::{Pattern, Selection};

pub struct Wish<'a> {
    pub only: Option<&'a NamePattern>,
    pub replace: bool,
    pub parallel: usize,
}

/// The replicat must be stopped, and is kept so.
pub fn load(home: &Home, group: &Group, replicat: &Replicat, wish: &Wish<'_>) -> Result<Outcome> {
    let _lock = lock_stopped(home, &group.program())?;
    let registry = Registry::load(home)?;
    let (writer, extract) = registry
        .writer_of(&replicat.trail)
        .with_context(|| format!("no extract of this home writes {}", replicat.trail))?;
    let extract_file = writer.parameter_file(home);
    let (capturing, applying) = (
        params::load_for(&extract_file, &writer.program())?,
        params::load_for(&group.parameter_file(home), &group.program())?,
    );
    let edited = Time(
        extract_file
            .metadata()?
            .modified()?
            .duration_since(std::time::UNIX_EPOCH)
            .unwrap_or_default()
            .as_micros() as i64,
    );
    let (state, checkpoint) = process::state(home, &writer.program())?;
    ensure!(
        !matches!(state, State::Running(_)) || checkpoint.started > Some(edited),
        "{} has not read its parameter file since it was edited; STOP and START it first",
        writer.program()
    );
    // Tables that the extract has not found yet are taken in now, so that they are before the snapshot.
    wait::barrier(home, writer, extract)?;

    let schema = &extract.capture.source.default_schema;
    let rules = capturing.rules_of_trail(home, &replicat.trail);
    let selection = Selection::new(&rules, &capturing.excludes, schema);
    let (source, target) = (
        Database::new(home, capturing.login.resolve(home)?)?,
        Database::new(home, applying.login.resolve(home)?)?,
    );
    let tables = source
        .catalog()?
        .tables()?
        .into_iter()
        .filter(|table| table.obstacle.is_none())
        .map(|table| table.name);
    load::run(&Order {
        source: &source,
        capture: &extract.capture,
        captured: tables
            .filter_map(|name| selection.rules_for(&name).first().copied().map(|rule| (name, rule)))
            .collect(),
        target: &target,
        maps: &Selection::new(&applying.rules, &applying.excludes, schema),
        key: LoadKey { group: &replicat.key, generation: replicat.generation },
        only: wish.only.map(|name| Pattern::new(name, schema)),
        replace: wish.replace,
        parallel: wish.parallel,
    })
}
