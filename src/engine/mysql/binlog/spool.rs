//! Holds the events of one transaction, since only its end says whether they count.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::home::random_id;

const MEMORY_BYTES: usize = 8 << 20;
/// A kind and a length.
const HEAD_BYTES: usize = 5;

pub struct Spool {
    folder: PathBuf,
    /// It has no name, and holds the `filed` bytes that come before `memory`.
    file: Option<File>,
    filed: u64,
    memory: Vec<u8>,
    /// How far it has been read, and the last event that was read from the file.
    read: u64,
    event: Vec<u8>,
}

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, file: None, filed: 0, memory: Vec::new(), read: 0, event: Vec::new() }
    }

    pub fn len(&self) -> u64 {
        self.filed + self.memory.len() as u64
    }

    #[inline]
    pub fn push(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        self.memory.push(kind);
        self.memory.extend_from_slice(&(body.len() as u32).to_le_bytes());
        self.memory.extend_from_slice(body);
        if self.memory.len() < MEMORY_BYTES {
            return Ok(());
        }
        self.spill().with_context(|| format!("cannot keep a large transaction in {}", self.folder.display()))
    }

    fn spill(&mut self) -> Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let path = self.folder.join(random_id()?);
                fs::create_dir_all(&self.folder)?;
                let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
                fs::remove_file(path).map(|()| none.insert(file))?
            }
        };
        file.write_all_at(&self.memory, self.filed)?;
        self.filed = self.len();
        self.memory.clear();
        self.memory.shrink_to(2 * MEMORY_BYTES);
        Ok(())
    }

    /// Goes back to a length that it had, and to its start for reading.
    #[inline]
    pub fn truncate(&mut self, length: u64) {
        self.memory.truncate(length.saturating_sub(self.filed) as usize);
        (self.filed, self.read) = (self.filed.min(length), 0);
        if self.filed == 0 && self.file.take().is_some() {
            self.event = Vec::new();
        }
    }

    #[inline]
    pub fn next(&mut self) -> Result<Option<(u8, &[u8])>> {
        let length = |head: &[u8]| u32::from_le_bytes([head[1], head[2], head[3], head[4]]) as usize;
        let whole = match &self.file {
            _ if self.read == self.len() => return Ok(None),
            Some(file) if self.read < self.filed => {
                let mut head = [0; HEAD_BYTES];
                file.read_exact_at(&mut head, self.read)?;
                self.event.resize(HEAD_BYTES + length(&head), 0);
                file.read_exact_at(&mut self.event, self.read).map(|()| &self.event[..])?
            }
            _ => {
                let rest = &self.memory[(self.read - self.filed) as usize..];
                &rest[..HEAD_BYTES + length(rest)]
            }
        };
        self.read += whole.len() as u64;
        Ok(Some((whole[0], &whole[HEAD_BYTES..])))
    }
}
