//! The kinds of fault. Their pauses are the length of a fault, not a wait for anything.

use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::world::{Response, Site, Topology, World};
use super::{Verdict, power, work};
use crate::support::{Db, Engine, kill};

/// Those at which a call may fail, too.
const DISK_POINTS: [&str; 6] = ["reserve", "sync", "write", "written", "renamed", "purge"];
const OTHER_POINTS: [&str; 5] = ["synced", "publish", "acknowledge", "acknowledged", "confirm"];
const FILE_POINTS: [&str; 3] = ["shelve", "show", "shown"];
const DISCARD_POINTS: [&str; 2] = ["discard", "discarded"];
const COMMIT_POINTS: [&str; 2] = ["commit", "committed"];
const AHEAD_POINTS: [&str; 2] = ["commit_ahead", "committed_ahead"];
const LOAD_POINTS: [&str; 2] = ["note_load", "noted_load"];
/// A fault that nothing has run into by then is taken back, and does not count.
const ARMED: Duration = Duration::from_millis(2500);
/// More than the manager takes to purge.
const ABSENCE: Duration = Duration::from_millis(2500);

/// How often a fault has struck at each point.
pub static STRUCK_AT: Mutex<BTreeMap<&str, u32>> = Mutex::new(BTreeMap::new());

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Freeze,
    Crash,
    CrashAtCommit,
    FailedCall,
    FullDisk,
    ServerCrash,
    CutLink,
    ClockJump,
    PowerCut,
    /// The trail's first reader is stopped while files are filled and purged.
    Absence,
    /// The same, and a byte that it needs is wrong until it has stopped there.
    Rot,
    /// A table is loaded anew, and the load is killed.
    KilledLoad,
}

fn within_time(mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !holds() && started.elapsed() < ARMED {
        sleep(Duration::from_millis(10));
    }
    holds()
}

fn arm(site: &Site, point: &'static str, order: &str) -> bool {
    site.order(point, order);
    within_time(|| !site.orders.join(point).exists());
    let has_struck = !site.withdraw(point);
    *STRUCK_AT.lock().unwrap().entry(point).or_default() += u32::from(has_struck);
    has_struck
}

fn pick<'a, T>(items: &'a [T], random: &mut fastrand::Rng) -> Option<&'a T> {
    items.get(random.usize(..) % items.len().max(1))
}

impl Fault {
    /// As often as each is to strike.
    pub const ALL: [Self; 22] = {
        use Fault::*;
        [
            Kill,
            Kill,
            Freeze,
            Crash,
            Crash,
            Crash,
            Crash,
            CrashAtCommit,
            CrashAtCommit,
            FailedCall,
            FailedCall,
            FullDisk,
            ServerCrash,
            CutLink,
            CutLink,
            ClockJump,
            PowerCut,
            PowerCut,
            Absence,
            Rot,
            KilledLoad,
            KilledLoad,
        ]
    };

    /// Returns whether it has struck anything.
    pub fn strike(self, world: &World, random: &mut fastrand::Rng) -> Verdict<bool> {
        let (site, length) =
            (&world.sites[random.usize(..world.sites.len())], Duration::from_millis(random.u64(100..1500)));
        sleep(length / 4);
        let mut disk_points = DISK_POINTS.to_vec();
        disk_points.extend(FILE_POINTS.iter().filter(|_| site.groups.contains(&"lake")));
        disk_points.extend(
            DISCARD_POINTS
                .iter()
                .filter(|_| world.shape.response == Some(Response::Discard) && site.groups.contains(&"rep1")),
        );
        Ok(match self {
            Self::Kill => pick(&site.processes(), random).inspect(|pid| kill(**pid, Signal::KILL)).is_some(),
            Self::Freeze => pick(&site.processes(), random).is_some_and(|pid| {
                kill(*pid, Signal::STOP);
                sleep(length);
                kill(*pid, Signal::CONT);
                true
            }),
            Self::Crash => pick(&[&disk_points[..], &OTHER_POINTS].concat(), random)
                .is_some_and(|point| arm(site, point, "crash")),
            Self::CrashAtCommit => {
                let points = if world.shape.sends_ahead() { AHEAD_POINTS } else { COMMIT_POINTS };
                arm(&world.sites[world.sites.len() - 1], points[random.usize(..2)], "crash")
            }
            Self::FailedCall => {
                let (point, reports) = (disk_points[random.usize(..disk_points.len())], || {
                    site.log().matches("Input/output error").count()
                });
                let before = reports();
                let has_struck = arm(site, point, "fail");
                // A pool that gets no memory spills, and the manager's look at a trail's end is taken again.
                let may_be_absorbed = point == "reserve";
                world.until(&format!("the failure at {point} is reported"), false, || {
                    !has_struck || may_be_absorbed || reports() > before
                })?;
                has_struck
            }
            Self::FullDisk => {
                let refusals = || site.log().matches("No space left").count();
                let before = refusals();
                site.order("full", "");
                let has_struck = within_time(|| refusals() > before);
                sleep(length / 2);
                site.withdraw("full") && has_struck
            }
            Self::ServerCrash if world.broker.is_some() && random.bool() => {
                world.broker.iter().for_each(|broker| {
                    broker.kill();
                    broker.up();
                });
                true
            }
            Self::ServerCrash => match if random.bool() { &world.source } else { &world.targets[0] } {
                Db::Sqlite(_) => false,
                Db::Postgres(server, _) => {
                    server.restart("immediate");
                    true
                }
                Db::Mysql(server, _) => {
                    server.restart("");
                    true
                }
            },
            Self::CutLink => pick(&world.links, random).is_some_and(|link| {
                let before = link.controls.cuts.load(SeqCst);
                link.controls.cut_below.store(random.u64(2000..20_000), SeqCst);
                let has_struck = within_time(|| link.controls.cuts.load(SeqCst) > before);
                sleep(length / 2);
                link.controls.cut_below.store(0, SeqCst);
                has_struck
            }),
            Self::ClockJump => {
                site.order(
                    "clock",
                    ([5, 3600, 400 * 86_400][random.usize(..3)] + random.i64(0..100))
                        * if random.bool() { 1 } else { -1 },
                );
                true
            }
            Self::PowerCut => {
                let was_up = !site.processes().is_empty();
                power::cut(site, random);
                was_up
            }
            Self::KilledLoad => world.shape.topology != Topology::Kafka && kill_load(world, random)?,
            Self::Absence | Self::Rot => return absence(world, (self == Self::Rot).then_some(random)),
        })
    }
}

/// One that ends before the kill does not count, but its rows are checked all the same.
fn kill_load(world: &World, random: &mut fastrand::Rng) -> Verdict<bool> {
    let far = &world.sites[world.sites.len() - 1];
    world.await_recovery()?;
    let mut command = far.binary();
    command.arg("LOAD REPLICAT rep1, TABLE *.notes, REPLACE").stdout(Stdio::null()).stderr(Stdio::null());
    let mut load = command.spawn().unwrap();
    let is_emptied = || work::first_note(&world.targets[0]).is_none();
    match random.u8(..if world.shape.source == Engine::Postgres { 3 } else { 2 }) {
        0 => drop(within_time(|| load.try_wait().unwrap().is_some() || is_emptied())),
        1 => sleep(Duration::from_millis(random.u64(..1000))),
        _ => drop(arm(far, LOAD_POINTS[random.usize(..2)], "crash")),
    }
    load.kill().unwrap();
    Ok(load.wait().unwrap().code().is_none())
}

/// Has the extract begin a new file, and put some transactions in it. Returns the file's number.
fn next_file(world: &World) -> Verdict<u64> {
    let near = &world.sites[0];
    let end = || near.group("ext1")["trails"][0].take();
    let before = end()["seqno"].as_u64();
    near.ok("SEND ext1, ROLLOVER");
    let mut seqno = None;
    world.until("the extract writes a new file", false, || {
        let end = end();
        seqno = end["seqno"].as_u64();
        seqno > before && end["rba"].as_u64() > Some(4000)
    })?;
    Ok(seqno.unwrap_or_default())
}

fn absence(world: &World, rot: Option<&mut fastrand::Rng>) -> Verdict<bool> {
    let near = &world.sites[0];
    let Some(reader) = near.groups.get(1).filter(|_| rot.is_none() || !world.shape.is_in_memory) else {
        return Ok(false);
    };
    world.await_recovery()?;
    world.until("every process is up", true, || {
        near.processes().len() > near.groups.len() && near.group("ext1")["status"] == "RUNNING"
    })?;
    near.ok(&format!("STOP {reader}"));
    let Some(random) = rot else {
        (0..if world.shape.is_in_memory { 0 } else { 2 }).try_for_each(|_| next_file(world).map(drop))?;
        sleep(ABSENCE);
        return Ok(true);
    };
    let name = format!("aa{:09}", next_file(world)?);
    next_file(world)?;
    let (path, head) = (near.root.join("dirdat").join(&name), work::head(&world.source));
    let sound = fs::read(&path).unwrap();
    let mut rotten = sound.clone();
    rotten[random.usize(2000..4000)] ^= 1 << random.u8(..8);
    // In place, as a disk would do it.
    let put = |bytes: &[u8]| {
        std::io::Write::write_all(&mut fs::File::options().write(true).open(&path).unwrap(), bytes).unwrap()
    };
    put(&rotten);
    world.excuses.lock().unwrap().push(format!("{name} is damaged"));
    near.run(&[&format!("START {reader}")], "");
    let has_stopped = || near.log().contains(&format!("{name} is damaged"));
    world.until("the reader stops at the damage", true, || {
        has_stopped() || work::head(&world.targets[0]) > head
    })?;
    put(&sound);
    if has_stopped() { Ok(true) } else { Err("the reader has passed the damage".into()) }
}
