//! Reads log files from a folder, as they arrive and grow.
//!
//! A file is left only after its closing event, since one that just ends may still be on its way.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::event::{self, ARTIFICIAL, Event, HEADER_BYTES, kind};
use super::{Events, FIRST_OFFSET, Place};
use crate::home::log;

const MAGIC: [u8; 4] = *b"\xfebin";
const READ_BYTES: usize = 256 << 10;
/// Files that are copied together may arrive in any order.
const WARN_AFTER: Duration = Duration::from_secs(3);

pub struct Folder {
    path: PathBuf,
    /// Of the next event to be read.
    next: Place,
    /// Where reading goes on after the first event of the first file.
    resume: Option<u64>,
    file: Option<BufReader<File>>,
    is_announced: bool,
    raw: Vec<u8>,
    /// Since when nothing has come; `None` once that was warned of.
    stalled: Option<Instant>,
}

impl Folder {
    pub fn open(path: PathBuf, from: Place) -> Self {
        let next = Place { offset: FIRST_OFFSET, ..from };
        Self {
            path,
            next,
            resume: Some(from.offset),
            file: None,
            is_announced: false,
            raw: Vec::new(),
            stalled: Some(Instant::now()),
        }
    }

    /// By their numbers.
    pub fn files(path: &Path) -> Result<BTreeMap<u32, PathBuf>> {
        let (mut files, mut stem) = (BTreeMap::new(), None);
        for entry in
            fs::read_dir(path).with_context(|| format!("cannot read the folder {}", path.display()))?
        {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let Some((own, number)) =
                name.rsplit_once('.').filter(|(own, number)| number.len() >= 6 && !own.starts_with('.'))
            else {
                continue;
            };
            let Ok(number) = number.parse() else { continue };
            let first = stem.get_or_insert(own.to_owned());
            ensure!(
                first == own,
                "{} has the logs {first} and {own}; keep each in a folder of its own",
                path.display()
            );
            files.insert(number, path.join(&name));
        }
        Ok(files)
    }

    /// Opened anew after each pause, since a copying program may have replaced the file.
    fn reopen(&mut self) -> Result<()> {
        let Some(path) = Self::files(&self.path)?.remove(&self.next.file) else { return Ok(()) };
        let (mut file, mut magic) =
            (File::open(&path).with_context(|| format!("cannot read {}", path.display()))?, [0; 4]);
        if file.metadata()?.len() >= FIRST_OFFSET {
            file.read_exact(&mut magic)?;
            ensure!(
                magic == MAGIC,
                "{} is not a binary log, or is encrypted; fetch it with mysqlbinlog --read-from-remote-server --raw",
                path.display()
            );
            file.seek(SeekFrom::Start(self.next.offset))?;
            self.file = Some(BufReader::with_capacity(READ_BYTES, file));
        }
        Ok(())
    }

    fn go_on(&mut self) {
        (self.next, self.file, self.is_announced) =
            (Place { file: self.next.file + 1, offset: FIRST_OFFSET }, None, false);
    }

    /// The event with which a server would begin to send the file.
    fn announce(&mut self) {
        let body = [
            &self.resume.unwrap_or(FIRST_OFFSET).to_le_bytes()[..],
            format!(".{}", self.next.file).as_bytes(),
        ]
        .concat();
        let size = (HEADER_BYTES + body.len()) as u32;
        self.raw = [
            &[0, 0, 0, 0, kind::ROTATE, 0, 0, 0, 0],
            &size.to_le_bytes()[..],
            &[0; 4],
            &ARTIFICIAL.to_le_bytes(),
            &body,
        ]
        .concat();
        self.is_announced = true;
    }

    /// Returns whether to look again at once.
    fn at_standstill(&mut self) -> Result<bool> {
        let files = Self::files(&self.path)?;
        if files.range(self.next.file + 1..).next().is_none() {
            self.stalled = Some(Instant::now());
            return Ok(false);
        }
        let marker = files.get(&self.next.file).map(|path| format!("{}.whole", path.display()));
        if marker.as_ref().is_some_and(|marker| Path::new(marker).exists()) {
            self.go_on();
            return Ok(true);
        }
        if self.stalled.take_if(|since| since.elapsed() > WARN_AFTER).is_some() {
            let cause = marker.map_or("that file is missing".into(), |marker| {
                format!("that file has no end; if its server crashed there and all of it has arrived, create {marker}")
            });
            log::event(
                log::ATTENTION,
                format_args!("Capture waits at {} although later files are there: {cause}.", self.next),
            );
        }
        Ok(false)
    }
}

impl Events for Folder {
    fn next(&mut self, patience: Duration) -> Result<Option<&[u8]>> {
        loop {
            if self.file.is_none() {
                self.reopen()?;
            }
            match &mut self.file {
                Some(_) if !self.is_announced => self.announce(),
                Some(file) => match event::read_next(file, &mut self.raw)
                    .with_context(|| format!("cannot read the log at {}", self.next))?
                {
                    true => {
                        self.next.offset += self.raw.len() as u64;
                        if let Some(offset) = self.resume.take().filter(|offset| *offset > self.next.offset) {
                            (self.next.offset, self.file) = (offset, None);
                        }
                        if matches!(Event::read(&self.raw)?.kind, kind::ROTATE | kind::STOP) {
                            self.go_on();
                        }
                    }
                    false => self.raw.clear(),
                },
                None => self.raw.clear(),
            }
            if !self.raw.is_empty() {
                self.stalled = self.stalled.filter(|_| self.file.is_some()).or(Some(Instant::now()));
                return Ok(Some(&self.raw));
            }
            self.file = None;
            if !self.at_standstill()? {
                std::thread::sleep(patience);
                return Ok(None);
            }
        }
    }
}
