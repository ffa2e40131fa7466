//! Decides which target tables to load, and from which source tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Order;
use crate::engine::{Fault, FaultKind, Target, TargetTable};
use crate::lcr::{Op, TableName};
use crate::params::Rule;
use crate::rules::TargetName;

/// A target table with all the source tables that feed it, since emptying it takes the rows of all.
pub struct Unit<'a> {
    pub table: Arc<TargetTable>,
    pub feeds: Vec<(&'a TableName, &'a Rule)>,
    pub has_rows: bool,
    /// Deletes are ignored, so it may hold rows that the source has no more.
    keeps_history: bool,
}

#[derive(Default)]
pub struct Plan<'a> {
    pub units: Vec<Unit<'a>>,
    /// Tables whose load is unfinished, and to which nothing is mapped any more.
    pub abandoned: Vec<String>,
    pub notices: Vec<String>,
}

fn is_asked_for(order: &Order<'_>, source: &TableName) -> bool {
    order.only.as_ref().is_none_or(|only| only.matches(source))
}

/// Every target table that rows are mapped to.
fn units<'a>(
    order: &'a Order<'_>,
    target: &mut dyn Target,
    problems: &mut Vec<String>,
) -> Result<BTreeMap<String, Unit<'a>>> {
    let is_source = order.source.catalog()?.instance()? == order.target.catalog()?.instance()?;
    let mut units = BTreeMap::new();
    for (source, capturing) in &order.captured {
        let mut reached = Vec::new();
        for rule in order.maps.rules_for(source) {
            let table = match target.table(&TargetName::of(rule, source)) {
                Err(error) if Fault::kind_of(&error) == Some(FaultKind::Absent) => {
                    let problem = format!(
                        "{source} has no table on the target. Create it, or leave it out with MAPEXCLUDE."
                    );
                    problems.extend(is_asked_for(order, source).then_some(problem));
                    continue;
                }
                table => table?,
            };
            ensure!(
                !is_source || table.name != *source,
                "{source} is mapped onto itself. Correct TARGETDB or the MAP"
            );
            let takes_inserts = [capturing, rule].iter().all(|rule| !rule.ignored.contains(&Op::Insert));
            // As in the stream, the most specific rule for a pair of tables is the one that counts.
            let is_first = !reached.contains(&table.handle);
            reached.push(table.handle);
            if is_first && takes_inserts {
                let empty =
                    Unit { table: table.clone(), feeds: Vec::new(), has_rows: false, keeps_history: false };
                let unit = units.entry(table.name.to_string()).or_insert(empty);
                unit.feeds.push((source, rule));
                unit.keeps_history |= capturing.keeps_history() || rule.keeps_history();
            }
        }
    }
    Ok(units)
}

/// Fails with every problem at once.
pub fn plan<'a>(order: &'a Order<'_>, target: &mut dyn Target) -> Result<Plan<'a>> {
    let (mut plan, mut problems, recorded) = (Plan::default(), Vec::new(), target.loads(order.key)?);
    let mut units = units(order, target, &mut problems)?;
    for (name, _) in
        recorded.iter().filter(|(name, position)| position.is_none() && !units.contains_key(*name))
    {
        plan.notices
            .push(format!("Nothing is mapped to {name} any more, so its unfinished load is given up."));
        plan.abandoned.push(name.clone());
    }
    units.retain(|_, unit| unit.feeds.iter().any(|(source, _)| is_asked_for(order, source)));
    ensure!(
        !(units.is_empty() && problems.is_empty() && plan.abandoned.is_empty()),
        "no such table is both captured into the replicat's trail and mapped by it"
    );
    let is_named = order.only.as_ref().is_some_and(|only| !only.table.is_wild());
    for (name, mut unit) in units {
        let record = recorded.get(&name).copied();
        if record.flatten().is_some() && !order.replace {
            plan.notices.push(format!("{name} was loaded before; REPLACE loads it again."));
            continue;
        }
        problems.extend(target.check_loadable(&unit.table).err().map(|error| error.to_string()));
        unit.has_rows = target.has_rows(&unit.table, None)?;
        let has_own_rows = unit.has_rows && record != Some(None);
        if has_own_rows && !order.replace {
            problems.push(format!("{name} already holds rows. Add REPLACE to delete them first."));
        } else if has_own_rows && unit.keeps_history && !is_named {
            problems.push(format!(
                "{name} ignores deletes or truncates, so it may hold rows that the source cannot give back. Use TABLE to \
                 load the others; it is replaced only if TABLE names its source outright."
            ));
        }
        plan.units.push(unit);
    }
    ensure!(problems.is_empty(), "nothing was loaded:\n{}", problems.join("\n"));
    Ok(plan)
}
