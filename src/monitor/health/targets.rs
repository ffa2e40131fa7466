//! The checks of a replicat's target, and of how it fits the source.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

use super::Findings;
use super::Severity::{Info, Problem, Warning};
use crate::apply::{Route, search};
use crate::compare::Ends;
use crate::compare::drift::{self, Flaw, Way};
use crate::engine::{Catalog, Database, Fault, FaultKind, definitions, missing_index};
use crate::home::registry::Group;
use crate::home::{Home, log};
use crate::lcr::schema::Class;
use crate::lcr::{Definition, Op, Table};
use crate::load::Link;
use crate::params::{Identifier, Settings};
use crate::rules::TargetName;
use crate::survey::{Condition, ask_manager};

/// By these words, the log says that a part of a schema change did not reach the target.
const NOT_FOLLOWED: [&str; 2] = ["is not replicated", "is left out"];

pub fn check(
    home: &Home,
    group: &Group,
    settings: Settings,
    stop: &Arc<AtomicBool>,
    findings: &mut Findings,
) -> Result<()> {
    let database = Database::new(home, settings.login.resolve(home)?)?.stopped_by(stop.clone());
    // To connect to such a target is to take it over from its replicat, which reports on it itself.
    if database.takes_records() {
        return Ok(());
    }
    let mut catalog = database.catalog()?;
    // Another home's source is reached through the manager. A frozen one is a finding already, and not worth a wait.
    let is_frozen = || ask_manager(home).is_ok_and(|(manager, _)| manager == Condition::Frozen);
    let link = Link::with_settings(home, group, settings)
        .ok()
        .filter(|link| link.up.source.has_rows() && !(link.up.source.is_paired() && is_frozen()))
        .map(|link| link.stopped_by(stop));
    let follows_ddl = link.as_ref().is_some_and(Link::follows_ddl);
    for problem in catalog.target_problems(&[])? {
        findings.add_message(
            if follows_ddl { Problem } else { Warning },
            "target_settings",
            &problem,
            "Mend that on the target",
        );
    }
    let Some(link) = link else { return Ok(()) };
    match link.up.source.catalog().and_then(|mut source| definitions(&mut *source)) {
        Err(error) => findings.add(Info, "drift", format!("the schemas are not compared: {error:#}"), ""),
        Ok(tables) => {
            check_tables(&link, &tables, &mut *catalog, findings)?;
            check_drift(&link, findings);
        }
    }
    Ok(())
}

/// Each as the replicat would open it.
fn check_tables(
    link: &Link,
    tables: &[Definition],
    catalog: &mut dyn Catalog,
    findings: &mut Findings,
) -> Result<()> {
    let mut target = link.target.target(link.applying.fire_triggers)?;
    for (source, outlet) in
        tables.iter().flat_map(|table| std::iter::repeat(table).zip(link.up.stages.outlets(&table.name)))
    {
        let mut source = source.clone();
        if let Some(rule) = outlet.rules.iter().rfind(|rule| !rule.key_columns.is_empty()) {
            let place = |name: &Identifier| name.find(source.columns.iter().map(|column| &*column.name));
            source.key = rule.key_columns.iter().filter_map(place).collect();
        }
        for rule in link.maps.rules_for(&outlet.name) {
            let table = match target.table(&TargetName::of(rule, &outlet.name)) {
                Err(error) if Fault::is_transient(&error) => return Err(error),
                // That is drift.
                Err(error) if Fault::kind_of(&error) == Some(FaultKind::Absent) => continue,
                Err(error) => {
                    findings.add_message(
                        Problem,
                        "target_settings",
                        &format!("{error:#}"),
                        "Mend that on the target",
                    );
                    target.rollback()?;
                    continue;
                }
                Ok(table) => table,
            };
            let only_inserts = rule.keeps_history()
                || rule.is_handled()
                || rule.ignores(Op::Update) && rule.ignores(Op::Delete);
            let has_key = !source.key.is_empty() || !rule.key_columns.is_empty();
            let route = (has_key && !only_inserts)
                .then(|| Route::new(&Table::new(source.clone()), table, rule, &*target).ok())
                .flatten();
            let Some((route, search)) =
                route.as_ref().and_then(|route| Some((route, search(&route.table, &route.source)?)))
            else {
                continue;
            };
            if let Some(statement) = missing_index(catalog, &route.table.name, &search)? {
                let text = format!(
                    "no index finds the rows of {}, so each update or delete reads the whole table",
                    route.table.name
                );
                findings.add(Warning, "no_index", text, format!("On the target, run: {statement}"));
            }
        }
    }
    target.rollback()
}

fn check_drift(link: &Link, findings: &mut Findings) {
    let drift = match drift::find(&Ends::of(link), link.key(), &[], &[]) {
        Err(error) => {
            return findings.add(Info, "drift", format!("the schemas are not compared: {error:#}"), "");
        }
        Ok(drift) => drift,
    };
    let programs = Vec::from_iter(link.up.groups.iter().chain([&link.reader]).map(Group::program));
    let mut skipped = Vec::new();
    if !drift.serious.is_empty() {
        skipped.extend(
            [log::NOTICE, log::ATTENTION]
                .map(|code| log::messages_of(&link.home, &programs, code, link.reader.added))
                .concat(),
        );
        skipped.retain(|line| NOT_FOLLOWED.iter().any(|words| line.contains(words)));
    }
    for Flaw { class, name, way, sentence } in &drift.serious {
        let stops_apply = *way == Way::Missing && matches!(class, Class::Table | Class::Column);
        let names_it =
            |line: &&String| [' ', '.'].iter().any(|before| line.contains(&format!("{before}{name} ")));
        let (check, cause) = match skipped.iter().rfind(names_it) {
            Some(line) => ("ddl", format!(" The log says: {line}")),
            None if !link.follows_ddl() => {
                ("ddl", " Schema changes are not replicated, since the extract has no DDL parameter.".into())
            }
            None => ("drift", String::new()),
        };
        let name = &link.reader.name;
        let mut fix = match way {
            Way::Missing if stops_apply => {
                format!(
                    "Create it on the target as the source has it, and fill it with CONVERGE REPLICAT {name}"
                )
            }
            Way::Missing => "Create it on the target as the source has it".into(),
            Way::Extra => "Drop it there, unless it is meant".into(),
            Way::Differs => "Alter it on the target to be as the source has it, unless that is meant".into(),
        };
        // A rename that has yet to arrive looks like one column too many and one too few, and to mend that loses its values.
        if link.follows_ddl() {
            fix = format!(
                "A schema change may be on its way, so first run WAIT REPLICAT {name} and check again. If this remains: {fix}"
            );
        }
        findings.add(
            if stops_apply { Problem } else { Warning },
            check,
            format!("{sentence}{cause}").trim_end_matches('.'),
            fix,
        );
    }
    if !drift.minor.is_empty() {
        let text = format!(
            "the schemas have {}",
            crate::home::text::counted(drift.minor.len(), "lesser difference")
        );
        findings.add(Info, "drift", text, format!("COMPARE REPLICAT {} lists them", link.reader.name));
    }
}
