//! Opens transactions that all see the server as of one place in its log.
//!
//! A commit is in the log before it is visible. MariaDB tells each snapshot its own place. On MySQL
//! commits are held for a moment, which also waits for those that are under way.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::super::binlog::{End, Place};
use super::super::connection::{Connection, is_denial};
use super::super::{catalog, login, qualified, readiness};
use crate::engine::{Database, Fault, FaultKind, joined};
use crate::home::log;

const BEGIN: &str =
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(300);
const FREE_ATTEMPTS: u32 = 20;
/// The lock would wait for such a statement, and all that come after it for the lock.
const LONG_STATEMENTS: &str = "SELECT id FROM information_schema.processlist \
    WHERE command IN ('Query', 'Execute') AND time > 1 AND info IS NOT NULL AND state NOT LIKE 'User %' LIMIT 1";

/// A log file's name, and a place in it.
pub type Moment = (String, Place);

pub fn open(database: &Database, readers: usize) -> Result<(Vec<Connection>, Moment)> {
    let mut readers: Vec<Connection> = (0..readers).map(|_| login::open(database)).collect::<Result<_>>()?;
    let mut holder = login::open(database)?;
    holder.run("SET lock_wait_timeout = 1")?;
    let moment = if holder.is_mariadb {
        on_mariadb(&mut holder, &mut readers)
    } else {
        on_mysql(database, &mut holder, &mut readers)
    }?;
    Ok((readers, moment))
}

fn begin_on_mariadb(readers: &mut [Connection]) -> Result<Vec<Moment>> {
    readers.iter_mut().try_for_each(|reader| reader.run("ROLLBACK"))?;
    readers.iter_mut().try_for_each(|reader| reader.start(BEGIN.as_bytes()))?;
    readers.iter_mut().try_for_each(|reader| reader.finish(|_| Ok(())))?;
    let moment = |reader: &mut Connection| {
        let rows = reader
            .query("SHOW STATUS LIKE 'binlog_snapshot_file'; SHOW STATUS LIKE 'binlog_snapshot_position'")?;
        let (file, offset) = rows
            .first()
            .filter(|file| !file.text(1).is_empty())
            .zip(rows.get(1))
            .context(readiness::LOG_IS_OFF)?;
        Ok((file.text(1).to_owned(), Place::new(file.text(1), offset.number(1)?)?))
    };
    readers.iter_mut().map(moment).collect()
}

/// Where commits come too fast and cannot be held, fewer readers are left.
fn on_mariadb(holder: &mut Connection, readers: &mut Vec<Connection>) -> Result<Moment> {
    // Only a session that logs nothing lets go of a table's lock with a savepoint.
    if Fault::refusal(readers.iter_mut().try_for_each(|reader| reader.run("SET sql_log_bin = 0")))?.is_some()
    {
        let fix = readiness::grant(holder, "BINLOG ADMIN", "*.*")?;
        log::event(
            log::ATTENTION,
            format_args!(
                "A migration of the source must wait until this load has ended. To spare it that, run: {fix}"
            ),
        );
    }
    let mut moments = begin_on_mariadb(readers)?;
    for attempts_left in (0..FREE_ATTEMPTS).rev() {
        if moments.iter().all(|moment| *moment == moments[0]) {
            break;
        } else if attempts_left == 0 {
            let _ = holder.run("BACKUP STAGE START; BACKUP STAGE BLOCK_COMMIT");
        }
        moments = begin_on_mariadb(readers)?;
    }
    let mut agrees = moments.iter().map(|moment| *moment == moments[0]);
    readers.retain(|_| agrees.next() == Some(true));
    Ok(moments.swap_remove(0))
}

fn on_mysql(database: &Database, holder: &mut Connection, readers: &mut [Connection]) -> Result<Moment> {
    let started = Instant::now();
    while !hold_commits(holder)? {
        database.check_not_stopped()?;
        if started.elapsed() > LONGEST_WAIT {
            return Err(Fault::error(
                FaultKind::Busy,
                "long statements on the source leave no moment for a snapshot; LOAD again once they have ended",
            ));
        }
        std::thread::sleep(PAUSE);
    }
    readers.iter_mut().try_for_each(|reader| reader.run(BEGIN))?;
    let End { file, place, .. } = End::of(holder)?;
    holder.run("UNLOCK TABLES").map(|()| (file, place))
}

/// Returns whether that could be done now.
fn hold_commits(holder: &mut Connection) -> Result<bool> {
    if !holder.query(LONG_STATEMENTS)?.is_empty() {
        return Ok(false);
    }
    let mut outcome = holder.run("FLUSH TABLES WITH READ LOCK");
    // Managed services may not allow that.
    if outcome.as_ref().is_err_and(is_denial) {
        let tables = catalog::tables(holder)?;
        let locks = joined(&tables, ", ", |table| format!("{} READ", qualified(&table.name)));
        outcome = if tables.is_empty() { Ok(()) } else { holder.run(&format!("LOCK TABLES {locks}")) };
    }
    match outcome {
        Err(error) if matches!(Fault::kind_of(&error), Some(FaultKind::Busy | FaultKind::Absent)) => {
            Ok(false)
        }
        outcome => outcome.map(|()| true).map_err(|error| readiness::with_grant(error, holder, "RELOAD")),
    }
}
