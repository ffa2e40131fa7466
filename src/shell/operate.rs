//! Starting, stopping and waiting.

use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde_json::json;

use super::{Call, Reply, Shell};
use crate::home::control::{self, GroupRequest, ManagerRequest};
use crate::home::process::{self, State};
use crate::home::registry::{Group, Registry};
use crate::home::text::counted;
use crate::home::{Home, ProgramKind, log};
use crate::lcr::Time;
use crate::params::syntax::OPERAND;
use crate::setup::replicats::{self, Skip};
use crate::setup::running::{self, end};
use crate::setup::{servers, wait};
use crate::{manager, params};

pub fn start_manager(shell: &mut Shell, _: &Call) -> Result<Reply> {
    Ok(Reply::of(if running::start_manager(&shell.home)? {
        "Manager started."
    } else {
        "MGR is already running."
    }))
}

pub fn stop_manager(shell: &mut Shell, call: &Call) -> Result<Reply> {
    shell.confirm(call, "Without the manager, groups are not restarted and trails are not purged.\nAre you sure you want to stop it")?;
    let home = &shell.home;
    if !running::stop_manager(home)? {
        return Ok(Reply::of("Manager is already stopped."));
    }
    let mut running = Vec::new();
    for group in Registry::load(home)?.groups {
        running.extend(process::running(home, &group.program())?.map(|_| group.name.to_string()));
    }
    let notice = (!running.is_empty())
        .then(|| format!("Still running: {}. STOP ER * stops them.", running.join(", ")));
    Ok(Reply::of("Sending STOP request to MANAGER ...\nRequest processed.\nManager stopped.")
        .with_notices(notice.into_iter().collect()))
}

pub fn refresh_manager(shell: &mut Shell, _: &Call) -> Result<Reply> {
    manager::ask::<()>(&shell.home, &ManagerRequest::Refresh)?;
    Ok(Reply::of("Sending REFRESH request to MANAGER ...\nRequest processed."))
}

pub fn start_group(home: &Home, reply: &mut Reply, group: &Group) -> Result<()> {
    let program = group.program();
    if program.kind.is_server() {
        process::release(home, &program)?;
        reply.line(format!("{program} is ready for a client."));
        return Ok(());
    } else if process::running(home, &program)?.is_some() {
        reply.line(format!("{program} is already running."));
        return Ok(());
    }
    reply.line("Sending START request to MANAGER ...");
    let started = Time::now();
    running::start(home, group)?;
    if params::of_group(home, group).is_ok_and(|settings| settings.only_checks) {
        reply.line(format!("{program} has no mistakes in its parameters. Take out CHECKPARAMS to run it."));
        reply.notices(log::warnings_of(home, std::slice::from_ref(&program), started));
        return running::stop(home, &program).map(drop);
    }
    reply.line(format!("{program} starting"));
    reply.notices(
        control::ask(home, &program, &GroupRequest::Warnings, Duration::from_secs(1)).unwrap_or_default(),
    );
    Ok(())
}

pub fn start(shell: &mut Shell, call: &Call) -> Result<Reply> {
    let (home, args) = (&shell.home, &call.args);
    let until = |option, is_included| args.text(option).map(|csn| Skip::Until(csn, is_included));
    let skip = until("ATCSN", false)
        .or(until("AFTERCSN", true))
        .or(args.has("SKIPTRANSACTION").then_some(Skip::Transaction));
    ensure!(
        args.given().count() <= 1,
        args.mistake(OPERAND, "choose one of ATCSN, AFTERCSN and SKIPTRANSACTION")
    );
    ensure!(
        skip.is_none() || !call.is_wild(),
        args.mistake(OPERAND, "name the one replicat that is to pass over changes")
    );
    Reply::for_groups(home, call, |reply, group| {
        let program = group.program();
        match process::running(home, &program)? {
            Some(_) => ensure!(skip.is_none(), "{program} is running; STOP it first"),
            None => replicats::set_skip(home, group, skip.unwrap_or(Skip::Nothing))?,
        }
        start_group(home, reply, group)
    })
}

pub fn stop_group(home: &Home, reply: &mut Reply, group: &Group) -> Result<()> {
    let program = group.program();
    if program.kind.is_server() {
        let state = if servers::stop(home, group)? {
            "stopped, and takes no client until it is started"
        } else {
            "already stopped"
        };
        reply.line(format!("{program} is {state}."));
        return Ok(());
    }
    let pid = end(home, &program, Signal::TERM)?;
    let (state, checkpoint) = process::state(home, &program)?;
    match (pid, state) {
        (Some(_), State::Abended) => {
            anyhow::bail!(
                "{program} abended as it was stopping: {}",
                checkpoint.error.as_deref().unwrap_or("it was killed")
            )
        }
        (Some(_), _) => reply.line(format!("Sending STOP request to {program} ...\nRequest processed.")),
        (None, State::Abended) => {
            reply.line(format!("{program} is not currently running, and will not be restarted."))
        }
        (None, _) => reply.line(format!("{program} is already stopped.")),
    }
    Ok(())
}

pub fn stop(shell: &mut Shell, call: &Call) -> Result<Reply> {
    Reply::for_groups(&shell.home, call, |reply, group| stop_group(&shell.home, reply, group))
}

pub fn kill(shell: &mut Shell, call: &Call) -> Result<Reply> {
    Reply::for_groups(&shell.home, call, |reply, group| {
        let program = group.program();
        if program.kind.is_server() {
            return stop_group(&shell.home, reply, group);
        }
        reply.line(match end(&shell.home, &program, Signal::KILL)? {
            Some(pid) => format!("Killed process ({pid}) for {program}."),
            None => format!("{program} is not currently running."),
        });
        Ok(())
    })
}

pub fn wait(shell: &mut Shell, call: &Call) -> Result<Reply> {
    let deadline = call.deadline();
    let has_replicat =
        call.groups(&shell.home)?.iter().any(|group| group.program().kind == ProgramKind::Replicat);
    ensure!(has_replicat, "{} names no replicat to wait for", call.args.operand());
    Reply::for_groups(&shell.home, call, |reply, group| {
        if let Some(replicat) = group.replicat() {
            let position = wait::wait(&shell.home, group, replicat, deadline)?;
            let (name, queued) = (&group.name, wait::queued(&shell.home, group));
            reply.line(match queued {
                0 => format!("{} has applied everything up to position {position}.", group.program()),
                _ => format!("{} has come to position {position}, but its error queue holds {}; see INFO ERRORS {name}.", group.program(), counted(queued, "transaction")),
            });
            reply.push("groups", json!({ "name": name, "position": position, "queued": queued }));
        }
        Ok(())
    })
}
