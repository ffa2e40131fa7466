//! Drains TPC-B backlogs with redotrail and with PostgreSQL's own logical replication, in turns.
//!
//! Run it with `tests/run --bench backlog [TRANSACTIONS]`. Each contender has its own source and target
//! server and its own defaults, and gets backlogs from the same seeds. The clock runs from the
//! command that starts replication until the backlog's last row is visible on the target.

mod figures;
#[path = "../it/support/mod.rs"]
#[expect(unused, reason = "the tests use the rest")]
mod support;

use std::time::{Duration, Instant};

use support::{Db, Home, Pipeline, Plan, Server, eventually};

const ROUNDS: u32 = 5;
const DEFAULT_TRANSACTIONS: u32 = 50_000;
const CHANGES_PER_TRANSACTION: u32 = 4;
const TABLES: [&str; 4] = ["pgbench_accounts", "pgbench_tellers", "pgbench_branches", "pgbench_history"];
/// The last setting keeps the subscription's launcher from pausing between starts.
const SETTINGS: &str = "fsync = on\nshared_buffers = 1GB\nmax_wal_size = 8GB\ncheckpoint_timeout = 1h\nautovacuum = off\nwal_retrieve_retry_interval = 1ms";

struct Contender {
    name: &'static str,
    source: Db,
    target: Db,
    start: Box<dyn Fn()>,
    stop: Box<dyn Fn()>,
    rates: Vec<f64>,
}

fn bank() -> Db {
    let db = Db::on(&Server::start(SETTINGS), "bank");
    db.server().run("pgbench", &["-i", "-q", "-s", "10", "bank"]);
    db.run("CREATE TABLE rounds (n int PRIMARY KEY)");
    db
}

impl Contender {
    fn built_in() -> Self {
        let (source, target) = (bank(), bank());
        source.run("CREATE PUBLICATION p FOR ALL TABLES");
        target.run(&format!(
            "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p WITH (copy_data = false, enabled = false)",
            source.url()
        ));
        let switch = |state: &'static str| {
            let target = target.clone();
            Box::new(move || target.run(&format!("ALTER SUBSCRIPTION s {state}")))
        };
        Self {
            name: "built-in",
            start: switch("ENABLE"),
            stop: switch("DISABLE"),
            source,
            target,
            rates: Vec::new(),
        }
    }

    fn redotrail() -> Self {
        let (source, target) = (bank(), bank());
        let pipeline =
            std::rc::Rc::new(Pipeline::add(Home::new(), source.clone(), target.clone(), &Plan::default()));
        pipeline.ok("ALTER EXTTRAIL aa, MEGABYTES 500");
        let command = |command: &'static str| {
            let pipeline = pipeline.clone();
            Box::new(move || drop(pipeline.ok(command)))
        };
        Self {
            name: "redotrail",
            start: command("START ER *"),
            stop: command("STOP ER *"),
            source,
            target,
            rates: Vec::new(),
        }
    }

    fn drain(&mut self, round: u32, transactions: u32) {
        let mut pgbench = self.source.server().program("pgbench");
        pgbench.args([
            "-n",
            "-M",
            "prepared",
            "-c",
            "2",
            "-t",
            &(transactions / 2).to_string(),
            &format!("--random-seed={round}"),
            "bank",
        ]);
        assert!(pgbench.env("PGOPTIONS", "-c synchronous_commit=off").output().unwrap().status.success());
        self.source.run(&format!("INSERT INTO rounds VALUES ({round})"));

        let (mut watcher, started) = (self.target.session(), Instant::now());
        (self.start)();
        while watcher.try_rows(&format!("SELECT FROM rounds WHERE n = {round}")).unwrap().is_empty() {
            assert!(started.elapsed() < Duration::from_secs(600), "{} is stuck", self.name);
            std::thread::sleep(Duration::from_millis(5));
        }
        self.rates.push(f64::from(transactions * CHANGES_PER_TRANSACTION) / started.elapsed().as_secs_f64());

        // Neither may carry log that it has already read over into its next turn.
        for _ in 0..2 {
            self.source.run("CHECKPOINT");
            let end = self.source.value("SELECT pg_current_wal_lsn()");
            eventually("the slot moves on", || {
                self.source.value(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots"))
                    == "t"
            });
        }
        (self.stop)();
        eventually("the slot is free", || {
            self.source.value("SELECT active FROM pg_replication_slots") == "f"
        });
        for table in TABLES {
            let digest = format!("SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t");
            assert_eq!(
                self.source.value(&digest),
                self.target.value(&digest),
                "{}: {table} differs",
                self.name
            );
        }
    }
}

fn main() {
    let transactions =
        std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(DEFAULT_TRANSACTIONS);
    println!(
        "TPC-B at scale 10: {ROUNDS} backlogs of {} changes each",
        transactions * CHANGES_PER_TRANSACTION
    );
    let mut contenders = [Contender::built_in(), Contender::redotrail()];
    for round in 1..=ROUNDS {
        let first = round as usize % 2;
        [first, 1 - first].into_iter().for_each(|turn| contenders[turn].drain(round, transactions));
    }
    let [peer, ours] =
        contenders.each_mut().map(|contender| figures::report_rates(contender.name, &mut contender.rates));
    println!("redotrail is {:.2} times as fast; all targets were equal to their sources", ours / peer);
}
