//! Text that people write: parameter files, command files and settings.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Reads UTF-8, or UTF-16 with a byte-order mark. Other bytes become U+FFFD.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{} is larger than the limit of {} MB",
        path.display(),
        MAX_FILE_BYTES >> 20
    );
    Ok(decode(&bytes))
}

/// The last `limit` bytes of a file, and whether that is all of it.
pub fn read_end(path: &Path, limit: u64) -> Result<(String, bool)> {
    let read = || {
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        let start = file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(limit)))?;
        file.read_to_end(&mut bytes)?;
        std::io::Result::Ok((decode(&bytes), start == 0))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Also turns every kind of line end into a line feed.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n")
}

/// Escapes control characters, so that a name or value cannot forge a line or steer a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}
