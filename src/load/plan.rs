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
}

/// Returns the tables to load and those that were loaded before, or every problem at once.
pub fn plan<'a>(order: &'a Order<'_>, target: &mut dyn Target) -> Result<(Vec<Unit<'a>>, Vec<TableName>)> {
    let is_asked_for = |source: &TableName| order.only.as_ref().is_none_or(|only| only.matches(source));
    let (mut units, mut problems) = (BTreeMap::<TableName, Unit<'a>>::new(), Vec::new());
    for source in &order.captured {
        for rule in order.maps.rules_for(source) {
            let table = match target.table(&TargetName::of(rule, source)) {
                Err(error) if Fault::kind_of(&error) == Some(FaultKind::Absent) => {
                    problems.extend(is_asked_for(source).then(|| {
                        format!(
                            "{source} has no table on the target. Create it, or leave it out with MAPEXCLUDE."
                        )
                    }));
                    continue;
                }
                table => table?,
            };
            ensure!(
                table.name != *source || !order.target.is_same_as(order.source),
                "{source} is mapped onto itself. Correct TARGETDB or the MAP"
            );
            let unit =
                units.entry(table.name.clone()).or_insert(Unit { table, feeds: Vec::new(), has_rows: false });
            // As in the stream, the most specific rule for a pair of tables is the one that counts.
            if unit.feeds.iter().all(|(other, _)| *other != source) {
                unit.feeds.push((source, rule));
            }
        }
    }
    for unit in units.values_mut() {
        unit.feeds.retain(|(_, rule)| !rule.ignored.contains(&Op::Insert));
    }
    units.retain(|_, unit| unit.feeds.iter().any(|(source, _)| is_asked_for(source)));
    ensure!(
        !units.is_empty() || !problems.is_empty(),
        "no such table is both captured into the replicat's trail and mapped by it"
    );

    let (recorded, mut due, mut loaded_before) = (target.loads(order.key)?, Vec::new(), Vec::new());
    for (name, mut unit) in units {
        let record = recorded.get(&name.to_string());
        if record.is_some_and(Option::is_some) && !order.replace {
            loaded_before.push(name);
            continue;
        }
        unit.has_rows = target.has_rows(&unit.table, None)?;
        if unit.has_rows && record.is_none() && !order.replace {
            problems.push(format!("{name} already holds rows. Add REPLACE to delete them first."));
        }
        due.push(unit);
    }
    ensure!(problems.is_empty(), "nothing was loaded:\n{}", problems.join("\n"));
    Ok((due, loaded_before))
}
