//! One trail file: its header, and checked access to its blocks.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::cipher::{FileKey, Secrecy};
use super::window::ReadWindow;
use super::{LastChange, Trail, block, damage};
use crate::lcr::{Mark, Position, Time};

pub const FORMAT_VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"REDOTRL\n";
const VERSION_AT: usize = MAGIC.len();
const LENGTH_AT: usize = VERSION_AT + 4;
const CHECKSUM_AT: usize = LENGTH_AT + 4;
const BODY_AT: usize = CHECKSUM_AT + 4;
const MAX_HEADER_BYTES: u64 = 64 << 10;
const SEARCH_BYTES: usize = 256 << 10;

/// Where a trail's changes come from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub engine: String,
    pub database: String,
    /// Tells this database from another of the same name.
    pub identity: String,
    /// The schema that a bare table name means.
    pub default_schema: String,
    /// The id of the capture whose positions these are.
    pub capture: String,
}

/// How the file before this one ended, by which a reader proves that it missed nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Previous {
    pub last: Position,
    /// The offset of its seal.
    pub end: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The same in all files of a trail, and in no other trail's.
    pub trail_id: String,
    pub seqno: u32,
    pub created: Time,
    pub source: Source,
    pub previous: Option<Previous>,
    /// The last commit or idle mark before this file, or where a new epoch begins.
    pub resume: Mark,
    /// The writer started again at `resume`: a transaction left unfinished before is void.
    pub restart: bool,
    /// The files before this one were lost with their memory. Whoever has all up to here may go on in it, since
    /// no change lies between here and `resume`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet_since: Option<Position>,
    /// The last change before `resume`, in a trail that is written from another home.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_change: Option<LastChange>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrecy: Option<Secrecy>,
}

impl Header {
    /// Every position in the file is greater than this one, but for that of a change which the last file has a part of.
    pub fn after(&self) -> Position {
        match self.previous {
            Some(previous) if !self.restart => previous.last,
            _ => self.quiet_since.unwrap_or(self.resume.position),
        }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let body = serde_json::to_vec(self)?;
        ensure!(
            ((BODY_AT + body.len()) as u64) <= MAX_HEADER_BYTES,
            "the header of a trail file is too large"
        );
        let mut bytes = MAGIC.to_vec();
        bytes.extend(FORMAT_VERSION.to_le_bytes());
        bytes.extend((body.len() as u32).to_le_bytes());
        bytes.extend(header_checksum(&bytes, &body).to_le_bytes());
        bytes.extend(body);
        Ok(bytes)
    }
}

fn header_checksum(start: &[u8], body: &[u8]) -> u32 {
    let mut hash = crc32fast::Hasher::new();
    hash.update(start);
    hash.update(body);
    hash.finalize()
}

/// The version and body of the header at the start of `bytes`, if it is whole.
fn checked_header(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let number = |at| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let body = bytes.get(BODY_AT..)?.get(..number(LENGTH_AT)? as usize)?;
    let intact = number(CHECKSUM_AT)? == header_checksum(&bytes[..CHECKSUM_AT], body);
    (bytes.starts_with(MAGIC) && intact).then_some((number(VERSION_AT)?, body))
}

pub struct TrailFile {
    pub path: PathBuf,
    pub header: Header,
    /// The offset of the first block.
    pub start: u64,
    pub is_in_memory: bool,
    file: File,
    pub(super) window: ReadWindow,
    key: Option<FileKey>,
}

/// An intact block, decrypted if it had to be.
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    pub header: block::Header,
    /// The offset of the next.
    pub end: u64,
}

impl TrailFile {
    pub fn open(trail: &Trail, seqno: u32) -> Result<Self> {
        let (file, stored) = Self::open_locked(trail, seqno)?;
        let key = file.header.secrecy.as_ref().map(|secrecy| secrecy.file_key(trail, &stored)).transpose()?;
        Ok(Self { key, ..file })
    }

    /// For its header alone, which needs no key, and is also returned as it is stored.
    pub fn open_locked(trail: &Trail, seqno: u32) -> Result<(Self, Vec<u8>)> {
        let path = trail.file_path(seqno);
        let context = || format!("cannot read trail file {}", path.display());
        // Memory first: a file leaves it only once it is whole on disk.
        let in_memory = trail.memory().and_then(|_| File::open(trail.memory_path(seqno)).ok());
        let is_in_memory = in_memory.is_some();
        let file = match in_memory.map_or_else(|| File::open(&path), Ok) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(missing(trail, seqno)),
            file => file.with_context(context)?,
        };
        let mut bytes = Vec::new();
        (&file).take(MAX_HEADER_BYTES).read_to_end(&mut bytes).with_context(context)?;
        let (version, body) = checked_header(&bytes)
            .ok_or_else(|| damage(&path, 0, "the header is cut short or fails its checksum"))?;
        ensure!(
            version <= FORMAT_VERSION,
            "trail file {} has format {version}, from a newer redotrail; use that version",
            path.display()
        );
        let header: Header = serde_json::from_slice(body).map_err(|error| damage(&path, 0, error))?;
        if header.seqno != seqno {
            return Err(damage(&path, 0, format!("it is file {} of a trail", header.seqno)));
        }
        let start = (BODY_AT + body.len()) as u64;
        bytes.truncate(start as usize);
        Ok((
            Self { path, header, start, is_in_memory, file, window: ReadWindow::default(), key: None },
            bytes,
        ))
    }

    /// For a file that is not encrypted and whose header is lost, with one to stand in for it.
    pub fn headless(trail: &Trail, header: Header) -> Result<Self> {
        let path = trail.file_path(header.seqno);
        let file = File::open(&path).with_context(|| format!("cannot read trail file {}", path.display()))?;
        Ok(Self {
            path,
            header,
            start: 0,
            is_in_memory: false,
            file,
            window: ReadWindow::default(),
            key: None,
        })
    }

    /// The offset of the first intact block from `offset` on.
    pub fn next_intact(&mut self, mut offset: u64) -> Result<Option<u64>> {
        let mut bytes = vec![0; SEARCH_BYTES];
        while let Some(starts) = (self.file.read_at(&mut bytes, offset)? + 1)
            .checked_sub(block::HEADER_BYTES)
            .filter(|starts| *starts > 0)
        {
            for start in (0..starts).filter(|start| block::may_begin(&bytes[*start..])) {
                if self.frame(offset + start as u64, u64::MAX)?.is_ok() {
                    return Ok(Some(offset + start as u64));
                }
            }
            offset += starts as u64;
        }
        Ok(None)
    }

    /// How many bytes there are from `offset` on, without the zeros at the end.
    pub fn written_after(&self, offset: u64) -> Result<u64> {
        let (mut bytes, mut passed, mut written) = (vec![0; SEARCH_BYTES], 0, 0);
        while let count @ 1.. = self.file.read_at(&mut bytes, offset + passed)? {
            written = bytes[..count]
                .iter()
                .rposition(|byte| *byte != 0)
                .map_or(written, |last| passed + last as u64 + 1);
            passed += count as u64;
        }
        Ok(written)
    }

    /// The intact block at `offset`, or what is wrong there. Nothing from `limit` on is touched.
    pub fn frame(&mut self, offset: u64, limit: u64) -> Result<Result<Frame<'_>, String>> {
        // Asked for each block, because touching a page that someone has cut off is a signal.
        let length = self.file.metadata()?.len();
        let problem = |end: u64| match end {
            end if end > limit => Some("a block reaches past the end of what was written".to_owned()),
            end if end > length => Some(format!("the file is cut short at {length} bytes")),
            _ => None,
        };
        let end = offset + block::HEADER_BYTES as u64;
        if let Some(problem) = problem(end) {
            return Ok(Err(problem));
        }
        let end = offset + block::Header::decode(self.window.bytes(&self.file, offset, end)?).frame_bytes();
        if let Some(problem) = problem(end) {
            return Ok(Err(problem + ", unless this block's length is damaged"));
        }
        let frame = self.window.bytes(&self.file, offset, end)?;
        let header = block::Header::decode(frame);
        let bytes = match &mut self.key {
            _ if !block::is_intact(frame) => Err("a block fails its checksum"),
            Some(key) if !header.has(block::SEAL) => {
                key.decrypt(frame, offset).ok_or("a block was tampered with")
            }
            _ => Ok(frame),
        };
        Ok(bytes.map(|bytes| Frame { bytes, header, end }).map_err(str::to_owned))
    }
}

pub fn missing(trail: &Trail, seqno: u32) -> anyhow::Error {
    anyhow!(
        "trail file {} is missing, and is needed from offset 0. Put it back; if it is gone, reload \
         the target and reposition the groups (see \"A damaged trail\" in the manual)",
        trail.file_path(seqno).display()
    )
}
