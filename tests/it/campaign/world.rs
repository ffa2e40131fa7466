//! The homes, databases and links of one round, and what must hold of them.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::{Verdict, work};
use crate::support::Engine::{Mariadb, Mysql, Postgres, Sqlite};
use crate::support::*;

const MANAGER: &str =
    "AUTORESTART ER *, RETRIES 100000, WAITSECONDS 0\nPURGEOLDEXTRACTS dirdat/*, USECHECKPOINTS";
const PATIENCE: Duration = Duration::from_secs(90);
const BRISK_RECOVERY: Duration = Duration::from_secs(2);
const REVIVAL_INTERVAL: Duration = Duration::from_secs(1);
/// Each transaction fills a batch, as many together do on a backlog.
pub const SMALL_BATCHES: &str = "GROUPTRANSOPS 3";
/// What an injected fault says.
const INJECTED: [&str; 2] = ["Input/output error", "No space left on device"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Topology {
    Direct,
    /// To a second target, in SQLite.
    FanOut,
    Pump,
    Remote,
    /// A pump sends the trail's blocks to another home.
    Forward,
    /// The same through a topic.
    Kafka,
}

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub source: Engine,
    pub target: Engine,
    pub topology: Topology,
    pub is_in_memory: bool,
    pub is_encrypted: bool,
    pub apply: &'static str,
    /// One more replicat writes files.
    pub has_files: bool,
    /// Some changes fail, and REPERROR does this with them.
    pub response: Option<Response>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Response {
    Discard,
    Queue,
}

impl Shape {
    pub const PLAIN: Self = Self {
        source: Postgres,
        target: Postgres,
        topology: Topology::Direct,
        is_in_memory: false,
        is_encrypted: false,
        apply: "",
        has_files: false,
        response: None,
    };

    pub fn of(seed: u64) -> Self {
        use Topology::*;
        let mut random = fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mysql = if std::env::var_os("REDOTRAIL_TEST_MYSQL").is_some() { Mysql } else { Mariadb };
        let [source, target] =
            [(); 2].map(|()| [Postgres, Postgres, Postgres, Sqlite, Mariadb, mysql][random.usize(..6)]);
        let topology = [Direct, FanOut, Pump, Remote, Forward, Kafka][random.usize(..6)];
        let apply = ["", SMALL_BATCHES, "APPLY_PARALLELISM 3", "NOBATCHSQL"][random.usize(..4)];
        let is_encrypted = random.u8(..3) == 0 && !matches!(topology, Remote | Forward | Kafka);
        let [is_in_memory, has_files] = [(); 2].map(|()| random.u8(..3) == 0);
        let response = [Response::Discard, Response::Queue].get(random.usize(..4)).copied();
        // SQLite's transactions are captured several at a time, so sound ones would be queued too.
        let response = response.filter(|response| (*response, source) != (Response::Queue, Sqlite));
        Self { source, target, topology, is_in_memory, is_encrypted, apply, has_files, response }
    }

    /// Whether the replicat leaves batches to the target, and commits them later.
    pub fn sends_ahead(&self) -> bool {
        self.apply == SMALL_BATCHES && self.target == Postgres
    }
}

/// A home on a machine of its own, as far as faults go.
pub struct Site {
    home: Home,
    pub orders: PathBuf,
    pub groups: Vec<&'static str>,
}

impl Deref for Site {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.home
    }
}

impl Site {
    fn new(lines: &str) -> Self {
        let mut home = Home::new();
        let orders = home.root.with_file_name("faults");
        ["disk", "drafts"].iter().for_each(|name| fs::create_dir_all(orders.join(name)).unwrap());
        home.environment.push(("REDOTRAIL_FAULTS", orders.display().to_string()));
        home.write("dirprm/mgr.prm", format!("{MANAGER}\n{lines}\n"));
        home.ok("START MANAGER");
        Self { home, orders, groups: Vec::new() }
    }

    /// `src/faults` says what each means.
    pub fn order(&self, name: &str, text: impl ToString) {
        let draft = self.orders.join("draft");
        fs::write(&draft, text.to_string())
            .and_then(|()| fs::rename(&draft, self.orders.join(name)))
            .unwrap();
    }

    /// Returns whether it was still there.
    pub fn withdraw(&self, name: &str) -> bool {
        fs::remove_file(self.orders.join(name)).is_ok()
    }

    /// The manager and the groups, found without their help.
    pub fn processes(&self) -> Vec<i32> {
        let own = format!("--detached\0--home\0{}\0", self.root.display());
        let pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|pid| {
            fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(&own))
        })
        .collect()
    }

    /// Does what an init system and an operator would.
    fn revive(&self) {
        if self.processes().len() <= self.groups.len() {
            self.run(&["START MANAGER"], "");
            self.run(&["START ER *"], "");
        }
    }
}

pub struct World {
    /// First, so that the processes end before their databases do.
    pub sites: Vec<Site>,
    pub shape: Shape,
    pub source: Db,
    pub targets: Vec<Db>,
    /// Every connection of the product, except to Kafka, passes one of these.
    pub links: Vec<Proxy>,
    pub broker: Option<Broker>,
    pub torn: OnceLock<String>,
    /// More words that an abend may have.
    pub excuses: Mutex<Vec<String>>,
    /// Since when the targets are waited for.
    awaited: Mutex<Option<Instant>>,
}

fn link_to(port: u16, links: &mut Vec<Proxy>) -> u16 {
    links.push(Proxy::to(port, Duration::ZERO));
    links[links.len() - 1].port
}

fn linked_url(db: &Db, links: &mut Vec<Proxy>) -> String {
    let port = match db {
        Db::Sqlite(_) => return db.url(),
        Db::Postgres(server, _) => server.port,
        Db::Mysql(server, _) => server.port,
    };
    db.url().replace(&format!(":{port}/"), &format!(":{}/", link_to(port, links)))
}

impl World {
    pub fn new(shape: Shape) -> Self {
        use Topology::*;
        let Shape { topology, .. } = shape;
        let targets = Vec::from_iter(
            [shape.target].into_iter().chain((topology == FanOut).then_some(Sqlite)).map(Db::new),
        );
        let (source, mut sites, mut links) = (Db::new(shape.source), vec![Site::new("")], Vec::new());
        targets.iter().chain([&source]).for_each(|db| db.run_each(&work::SCHEMA));
        source.run(work::STRAYS[0]);
        targets.iter().for_each(|db| db.run(work::STRAYS[1]));
        let (mut sending, broker) = (String::new(), (topology == Kafka).then(Broker::start));
        if let Some(broker) = &broker {
            sites.push(Site::new(&format!("COLLECT dirdat/bb, FROM {}/bb, MEGABYTES 1", broker.url())));
            sending = format!("RMTHOST {}/bb\nRMTTRAIL dirdat/bb", broker.url());
        }
        if matches!(topology, Remote | Forward) {
            let port = free_port();
            sites.push(Site::new(&format!("PORT {port}")));
            let key = sites[1].run(&["ADD ACCESSKEY near"], "").stdout;
            sites[0].ok(&format!("ALTER CREDENTIALSTORE ADD KEY {} ALIAS hub", key.lines().last().unwrap()));
            sending = format!(
                "RMTHOST 127.0.0.1, MGRPORT {}, USERIDALIAS hub\nRMTTRAIL dirdat/bb",
                link_to(port, &mut links)
            );
        }
        let (near, schema) = (&mut sites[0], source.schema());
        let trail = if topology == Remote { &sending } else { "EXTTRAIL dirdat/aa" };
        let (memory, secrecy) = (
            if shape.is_in_memory { ", MEMORY\nSTREAMSPOOLSIZE 2 MB\nSPLITTHRESHOLD 1 SECONDS" } else { "" },
            if shape.is_encrypted { "ENCRYPTTRAIL" } else { "" },
        );
        near.ok(&format!("DBLOGIN SOURCEDB {}\nADD TRANDATA {schema}.*", source.url()));
        let url = linked_url(&source, &mut links);
        near.add_writer(
            "ext1",
            "TRANLOG, BEGIN NOW",
            &format!("SOURCEDB {url}\nDDL\n{secrecy}\n{trail}{memory}\nTABLE {schema}.*;"),
        );
        near.groups.push("ext1");
        match topology {
            Pump => near.pump(
                "pmp1",
                "dirdat/aa",
                "EXTTRAIL dirdat/bb\nTABLE *.accounts, WHERE (id >= 0);\nTABLE *.*;",
            ),
            Forward | Kafka => near.pump("pmp1", "dirdat/aa", &format!("{sending}\nTABLE *.*;")),
            _ => {}
        }
        near.groups.extend(matches!(topology, Pump | Forward | Kafka).then_some("pmp1"));
        let (far, trail) =
            (sites.last_mut().unwrap(), if matches!(topology, Direct | FanOut) { "aa" } else { "bb" });
        for (name, target) in ["rep1", "rep2"].into_iter().zip(&targets) {
            let (url, apply) = (linked_url(target, &mut links), shape.apply);
            let response = if shape.response == Some(Response::Queue) { "QUEUE" } else { "DISCARD" };
            far.write(
                &format!("dirprm/{name}.prm"),
                format!(
                    "REPLICAT {name}\nTARGETDB {url}\n{apply}\nMAP {schema}.*, TARGET {0}.*;\n\
                     MAP {schema}.strays, TARGET {0}.strays, REPERROR (DEFAULT, {response});\n",
                    target.schema()
                ),
            );
            far.ok(&format!("ADD REPLICAT {name}, EXTTRAIL dirdat/{trail}"));
            far.groups.push(name);
        }
        if shape.has_files {
            let rules = format!("FILES SECONDS 1\nMAP {schema}.journal, TARGET lake.journal;");
            far.write("dirprm/lake.prm", format!("REPLICAT lake\nTARGETDB file:lake\n{rules}\n"));
            far.ok(&format!("ADD REPLICAT lake, EXTTRAIL dirdat/{trail}"));
            far.groups.push("lake");
        }
        sites.iter().for_each(|site| drop(site.ok("START ER *")));
        Self {
            sites,
            shape,
            source,
            targets,
            links,
            broker,
            torn: OnceLock::new(),
            excuses: Mutex::new(INJECTED.map(str::to_owned).into()),
            awaited: Mutex::default(),
        }
    }

    fn check(&self) -> Verdict {
        let (log, excuses) =
            (String::from_iter(self.sites.iter().map(|site| site.log())), self.excuses.lock().unwrap());
        let is_wrong =
            |line: &&str| line.contains("RDT-00300") && !excuses.iter().any(|excuse| line.contains(excuse));
        let abend = log.lines().find(is_wrong).map(|line| format!("a group has failed by itself: {line}"));
        self.torn.get().cloned().or(abend).map_or(Ok(()), Err)
    }

    /// Waits, with an eye on all that must hold. With `revives`, what is down is started.
    pub fn until(&self, what: &str, revives: bool, mut holds: impl FnMut() -> bool) -> Verdict {
        let (started, mut revived) = (Instant::now(), None::<Instant>);
        while self.check().map(|()| !holds())? {
            if started.elapsed() > PATIENCE {
                return Err(format!("never happened: {what}"));
            } else if revives && revived.is_none_or(|revived| revived.elapsed() > REVIVAL_INTERVAL) {
                self.sites.iter().for_each(Site::revive);
                revived = Some(Instant::now());
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    /// The application slows down for targets that lag, which on a busy machine would otherwise fall ever further behind.
    pub fn slowness(&self) -> u64 {
        if self.awaited.lock().unwrap().is_some_and(|since| since.elapsed() > BRISK_RECOVERY) {
            10
        } else {
            1
        }
    }

    /// Until each target has a transaction that the source does not have yet.
    pub fn await_recovery(&self) -> Verdict {
        let heads = || Vec::from_iter(self.targets.iter().map(work::head));
        let (mut now, before) = (None, heads());
        *self.awaited.lock().unwrap() = Some(Instant::now());
        self.until("the targets move on", true, || {
            now = now.or_else(|| work::head(&self.source));
            now.is_some() && heads().iter().all(|head| *head > now)
        })
        .inspect(|()| *self.awaited.lock().unwrap() = None)
        .map_err(|why| format!("{why}\nthey went from {before:?} to {:?}, and were to pass {now:?}", heads()))
    }

    pub fn await_equality(&self) -> Verdict {
        let rows =
            |db: &Db, table: &str| db.session().try_rows(&format!("SELECT * FROM {table} ORDER BY 1")).ok();
        work::tables().try_for_each(|(table, must_exist)| {
            let expected = rows(&self.source, &table);
            assert!(expected.is_some() || !must_exist);
            let found = || Vec::from_iter(self.targets.iter().map(|target| rows(target, &table)));
            self.until(&format!("{table} is equal"), true, || found().iter().all(|rows| *rows == expected))
                .map_err(|why| {
                    format!(
                        "{why}\nsource: {:.600}\ntargets: {:.600}",
                        format!("{expected:?}"),
                        format!("{:?}", found())
                    )
                })
        })
    }

    pub fn check_failures(&self) -> Verdict {
        match self.shape.response {
            Some(Response::Queue) => self.await_queue(),
            _ => self.check_discards(),
        }
    }

    /// It must have each failed transaction once, and give them all up to a target that is mended.
    fn await_queue(&self) -> Verdict {
        let (far, target) = (&self.sites[self.sites.len() - 1], &self.targets[0]);
        let due = self.source.table("strays");
        self.until(&format!("the error queue holds {}", due.len()), true, || {
            far.group("rep1")["queued"] == due.len()
        })?;
        far.ok("STOP rep1");
        target.run_each(&["DROP TABLE strays", work::STRAYS[0]]);
        far.ok("RETRY ERROR rep1 ALL");
        let found = target.table("strays");
        if found == due {
            Ok(())
        } else {
            Err(format!("the error queue had {found:?} in the place of {due:?}"))
        }
    }

    /// After a crash it may have a change twice.
    fn check_discards(&self) -> Verdict {
        let file = self.sites[self.sites.len() - 1].read("dirrpt/REP1.dsc");
        let ids = file
            .lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["new"]["id"].to_string());
        let (found, due) =
            (BTreeSet::from_iter(ids), BTreeSet::from_iter(self.source.rows("SELECT id FROM strays")));
        if found == due {
            Ok(())
        } else {
            Err(format!("the discard file has {found:?} in the place of {due:?}"))
        }
    }

    /// They must have each line of the journal once, and in order.
    pub fn await_files(&self) -> Verdict {
        let (folder, mut found) = (self.sites[self.sites.len() - 1].root.join("lake"), Vec::new());
        let last = work::head(&self.source);
        self.until("the files are complete", true, || {
            let mut files = if folder.exists() { files_in(&folder) } else { Vec::new() };
            files.sort();
            let text = String::from_iter(
                files.iter().filter(|path| path.is_file()).map(|path| fs::read_to_string(path).unwrap()),
            );
            let records = text.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
            found = records.filter_map(|record| record["new"]["n"].as_u64()).collect();
            found.last().copied() == last
        })?;
        let wrong = found.iter().zip(1..).find(|(n, place)| **n != *place);
        wrong.map_or(Ok(()), |(n, place)| Err(format!("the files have {n} in the place of {place}")))
    }

    pub fn recent_log(&self) -> String {
        let end = |site: &Site| {
            let log = site.log();
            let lines = Vec::from_iter(log.lines().filter(|line| !line.contains("Large transaction")));
            lines[lines.len().saturating_sub(25)..].join("\n")
        };
        Vec::from_iter(self.sites.iter().map(end)).join("\n\n")
    }
}
