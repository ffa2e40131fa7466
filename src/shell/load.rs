//! LOAD REPLICAT.

use anyhow::{Context, Result};
use serde_json::json;

use super::{Call, Reply, Shell, operate};
use crate::home::process::{self, State};
use crate::home::registry::Registry;
use crate::home::text::one_line;
use crate::params::syntax::OPERAND;
use crate::setup::loading::{self, Wish};

const DEFAULT_PARALLEL: u64 = 4;

pub fn load(shell: &mut Shell, call: &Call) -> Result<Reply> {
    let (home, registry) = (&shell.home, Registry::load(&shell.home)?);
    let group = registry.group(&call.name(OPERAND)?)?;
    let replicat =
        group.replicat().with_context(|| format!("{} is an extract; LOAD names a replicat", group.name))?;
    let parallel = call.args.number("PARALLEL").unwrap_or(DEFAULT_PARALLEL) as usize;
    let wish = Wish { only: call.args.table("TABLE"), replace: call.args.has("REPLACE"), parallel };

    let was_running = matches!(process::state(home, &group.program())?.0, State::Running(_));
    operate::stop_group(home, &mut Reply::default(), group)?;
    let mut reply = Reply::default().with("tables", json!([]));
    match loading::load(home, group, replicat, &wish) {
        Ok(outcome) => {
            for (table, rows) in &outcome.loaded {
                reply.line(one_line(&format!("Loaded {rows} rows into {table}.")));
                reply.push("tables", json!({ "schema": table.schema, "table": table.table, "rows": rows, "position": outcome.position }));
            }
            reply.notices(outcome.notices.iter().map(|notice| one_line(notice)).collect());
            reply.notices(
                (!was_running)
                    .then(|| format!("START {} to apply what has changed since.", group.program()))
                    .into_iter()
                    .collect(),
            );
        }
        Err(error) => reply.fail(&error),
    }
    // Also after a refusal, which has changed nothing. If a table is unfinished, the replicat says so.
    if let Err(error) = if was_running { operate::start_group(home, &mut reply, group) } else { Ok(()) } {
        reply.fail(&error);
    }
    Ok(reply)
}
