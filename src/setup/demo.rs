//! `redotrail demo`: a small bank replicated between two SQLite files by the real processes.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rusqlite::Connection;
use rusqlite::types::Value;
use rustix::process::Signal;

use crate::home::{GroupName, Home, Program, ProgramKind, process, random_id};

const ACCOUNTS: i64 = 1000;
const TRANSFERS: i64 = 20_000;
const TABLES: [&str; 2] = ["accounts", "transfers"];
const SCHEMA: &str = "PRAGMA journal_mode = WAL;
    CREATE TABLE accounts (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, balance INTEGER NOT NULL);
    CREATE TABLE transfers (id INTEGER PRIMARY KEY, payer INTEGER, payee INTEGER, amount INTEGER, made TEXT);";

const PARAMETER_FILES: [(&str, &str); 3] = [
    (
        "mgr",
        "-- Bring a group back when it dies, and delete trail files that have been applied.\nAUTORESTART ER *, RETRIES 5, WAITSECONDS 1\nPURGEOLDEXTRACTS dirdat/*, USECHECKPOINTS\n",
    ),
    (
        "ext1",
        "-- Capture every table of source.db into the trail dirdat/aa.\nEXTRACT ext1\nSOURCEDB sqlite:source.db\nEXTTRAIL dirdat/aa\nTABLE main.*;\n",
    ),
    (
        "rep1",
        "-- Apply the trail to the tables of the same names in target.db.\nREPLICAT rep1\nTARGETDB sqlite:target.db\nMAP main.*, TARGET main.*;\n",
    ),
];

const SET_UP: [&str; 5] = [
    "START MANAGER",
    "ADD EXTRACT ext1, TRANLOG, BEGIN NOW",
    "ADD EXTTRAIL dirdat/aa, EXTRACT ext1, MEGABYTES 100",
    "ADD REPLICAT rep1, EXTTRAIL dirdat/aa",
    "START ER *",
];

/// Works in `folder`, which must be empty or new, or else in a scratch folder.
pub fn run(folder: Option<&Path>, out: &mut dyn Write) -> Result<()> {
    let scratch = std::env::temp_dir().join(format!("redotrail-demo-{}", &random_id()?[..6]));
    let home = Home::at(folder.unwrap_or(&scratch))?;
    let root = home.root().display().to_string();
    ensure!(
        fs::read_dir(home.folder(".")?)?.next().is_none(),
        "{root} is not empty; the demo needs a new folder"
    );
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let mut demo = Demo { home, out, interrupted };
    if let Err(error) = demo.show() {
        // The manager takes its groups down with it.
        if let Some(pid) = process::signal(&demo.home, &Program::manager(), Signal::TERM)? {
            process::await_exit(&demo.home, &Program::manager(), pid, Duration::from_secs(30))?;
        }
        return Err(error);
    }
    let program = std::env::current_exe()?.display().to_string();
    let commands = [
        ("VIEW PARAMS ext1", "the parameter files are in dirprm/"),
        ("VIEW GGSEVT", "the log, with the kill and the restart"),
        ("START MANAGER", "then START ER *, and change source.db with any SQLite program"),
        ("HELP", "every command"),
    ];
    writeln!(
        demo.out,
        "\nEverything is stopped, and the home is yours to explore or delete:\n\n    {program} --home {root}\n"
    )?;
    commands.iter().try_for_each(|(command, why)| writeln!(demo.out, "    {command:<18} -- {why}"))?;
    Ok(())
}

struct Demo<'a> {
    home: Home,
    out: &'a mut dyn Write,
    interrupted: Arc<AtomicBool>,
}

impl Demo<'_> {
    fn show(&mut self) -> Result<()> {
        writeln!(
            self.out,
            "Making two SQLite databases and three parameter files in {}",
            self.home.root().display()
        )?;
        self.home.folder("dirprm")?;
        PARAMETER_FILES
            .iter()
            .try_for_each(|(name, text)| fs::write(self.home.parameter_file(name), text))?;
        let open = |name| {
            Connection::open(self.home.path(name))
                .and_then(|database| database.execute_batch(SCHEMA).map(|()| database))
        };
        let (mut source, target) = (open("source.db")?, open("target.db")?);
        SET_UP.iter().try_for_each(|command| self.command(command))?;

        writeln!(
            self.out,
            "\nOpening {ACCOUNTS} accounts and making {TRANSFERS} transfers between them, each a transaction."
        )?;
        self.workload(&mut source)?;
        ["WAIT REPLICAT rep1, TIMEOUT 120", "INFO ALL"]
            .iter()
            .try_for_each(|command| self.command(command))?;

        writeln!(self.out)?;
        for table in TABLES {
            let (sent, arrived) = (contents(&source, table)?, contents(&target, table)?);
            ensure!(
                sent == arrived,
                "{table} differs between source and target; this is a bug, please report it"
            );
            writeln!(self.out, "{table}: all {} rows are equal in source and target.", sent.len())?;
        }
        ["STOP ER *", "STOP MANAGER!"].iter().try_for_each(|command| self.command(command))
    }

    /// Runs a command the way a script would, and shows both.
    fn command(&mut self, command: &str) -> Result<()> {
        writeln!(self.out, "\nGGSCI> {command}")?;
        let mut shell = Command::new(std::env::current_exe()?);
        let output = shell.arg("--home").arg(self.home.root()).arg(command).stdin(Stdio::null()).output()?;
        self.out.write_all(&output.stdout)?;
        ensure!(
            output.status.success(),
            "{command} failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    }

    fn workload(&mut self, source: &mut Connection) -> Result<()> {
        source.execute_batch("PRAGMA synchronous = OFF")?;
        let open_accounts = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?1) \
                             INSERT INTO accounts SELECT i, 'owner ' || i, 1000 FROM n";
        source.execute(open_accounts, [ACCOUNTS])?;
        let bar = ProgressBar::new(TRANSFERS as u64)
            .with_style(ProgressStyle::with_template("{bar:40} {pos}/{len} transfers")?);
        for number in 0..TRANSFERS {
            ensure!(!self.interrupted.load(Ordering::Relaxed), "the demo was interrupted");
            if number == TRANSFERS / 2 {
                let name = GroupName::try_from("rep1".to_owned()).map_err(anyhow::Error::msg)?;
                let pid =
                    process::signal(&self.home, &Program::group(ProgramKind::Replicat, &name), Signal::KILL)?;
                let pid = pid.context("the replicat is not running")?;
                bar.suspend(|| writeln!(self.out, "Halfway: killed the replicat (process {pid}) with SIGKILL. The manager brings it back."))?;
            }
            let (payer, payee, amount) =
                (number * 7 % ACCOUNTS + 1, number * number % ACCOUNTS + 1, number % 97 + 1);
            let transfer = source.transaction()?;
            for (account, change) in [(payer, -amount), (payee, amount)] {
                transfer
                    .prepare_cached("UPDATE accounts SET balance = balance + ?2 WHERE id = ?1")?
                    .execute([account, change])?;
            }
            transfer
                .prepare_cached("INSERT INTO transfers VALUES (NULL, ?1, ?2, ?3, datetime())")?
                .execute([payer, payee, amount])?;
            transfer.commit()?;
            bar.inc(1);
        }
        bar.finish();
        Ok(())
    }
}

fn contents(database: &Connection, table: &str) -> Result<Vec<Vec<Value>>> {
    let mut query = database.prepare(&format!("SELECT * FROM {table} ORDER BY id"))?;
    let columns = query.column_count();
    let rows = query.query_map([], |row| (0..columns).map(|column| row.get(column)).collect())?;
    Ok(rows.collect::<Result<_, _>>()?)
}
