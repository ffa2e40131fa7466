//! The faults that the campaign in `tests/it/campaign` injects. **A release build has none of this.**
//!
//! A debug build obeys the files in the folder that `REDOTRAIL_FAULTS` names:
//!
//! | File | Effect |
//! |---|---|
//! | The name of a point | The next process to pass it takes the file, and is killed there, or fails there if the file says `fail` |
//! | `full` | Each point that needs room on a disk fails |
//! | `clock` | So many seconds are added to the time |
//! | `boot` | Its number changes the id of this boot |
//! | `break-N` | Invariant N of `man/design.md` is broken on purpose |
//!
//! In turn, it keeps in `disk/` what a power cut would leave of each file that it has synced, and in `drafts/` the CRC-32
//! of all contents that it has synced before a rename.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs, io};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{self, Signal};

static FOLDER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| env::var_os("REDOTRAIL_FAULTS").map(PathBuf::from));
/// Groups, the manager and a LOAD. The commands by which the campaign watches and steers are spared.
static IS_EXPOSED: LazyLock<bool> = LazyLock::new(|| {
    env::args_os().any(|word| word == "--detached" || word.as_encoded_bytes().starts_with(b"LOAD "))
});

#[inline]
fn file(name: &str) -> Option<PathBuf> {
    if cfg!(debug_assertions) { Some(FOLDER.as_ref()?.join(name)) } else { None }
}

/// 0 without that file.
#[inline]
pub fn number(name: &str) -> i64 {
    file(name).and_then(|file| fs::read_to_string(file).ok()?.parse().ok()).unwrap_or(0)
}

#[inline]
pub fn is_broken(invariant: u8) -> bool {
    cfg!(debug_assertions)
        && FOLDER.is_some()
        && file(&format!("break-{invariant}")).is_some_and(|file| file.exists())
}

#[inline]
pub fn pass(point: &str) -> io::Result<()> {
    let Some(armed) = file(point).filter(|_| *IS_EXPOSED) else { return Ok(()) };
    match fs::read(&armed).and_then(|order| fs::remove_file(&armed).map(|()| order)) {
        Err(_) => Ok(()),
        Ok(order) if order == b"fail" => Err(Errno::IO.into()),
        Ok(_) => Ok(process::kill_process(process::getpid(), Signal::KILL)?),
    }
}

/// The same for a point that needs room.
#[inline]
pub fn write(point: &str) -> io::Result<()> {
    if file("full").is_some_and(|full| *IS_EXPOSED && full.exists()) {
        Err(Errno::NOSPC.into())
    } else {
        pass(point)
    }
}

/// Runs `sync`, and notes that what `path` held before it will now outlast a power cut.
#[inline]
pub fn lasting(path: &Path, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let Some(disk) = file("disk") else { return sync() };
    let (_turn, bytes) = (TURN.lock(), fs::read(path));
    sync()?;
    let (Ok(bytes), draft) = (bytes, disk.with_extension(std::process::id().to_string())) else {
        return Ok(());
    };
    fs::write(&draft, bytes)?;
    fs::rename(draft, disk.join(path.components().collect::<PathBuf>().to_string_lossy().replace('/', "%")))
}

/// Runs `sync` for a draft that holds `bytes`.
#[inline]
pub fn drafted(bytes: &[u8], sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    sync()?;
    file("drafts").map_or(Ok(()), |drafts| fs::write(drafts.join(crc32fast::hash(bytes).to_string()), ""))
}
