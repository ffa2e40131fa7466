//! Mapped windows onto a trail file. They slide, so that memory does not grow with the file.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Mmap, MmapMut, MmapOptions, UncheckedAdvice};

use super::disk::Disk;

pub const WINDOW_BYTES: u64 = 2 << 20;

#[derive(Default)]
pub struct ReadWindow {
    start: u64,
    map: Option<Mmap>,
}

impl ReadWindow {
    /// The bytes from `start` to `end`, which the caller has checked are published and in the file.
    pub fn bytes(&mut self, file: &File, start: u64, end: u64) -> io::Result<&[u8]> {
        let covers = |map: &Mmap| self.start <= start && end <= self.start + map.len() as u64;
        let map = match self.map.take().filter(covers) {
            Some(map) => map,
            None => {
                self.start = start;
                let length = (end - start).max(WINDOW_BYTES) as usize;
                // SAFETY: the mapping may reach past the file's end and over bytes still being
                // written, but only published bytes are touched. The writer never changes those
                // and never shortens a file below them.
                unsafe { MmapOptions::new().offset(start).len(length).map(file)? }
            }
        };
        Ok(&self.map.insert(map)[(start - self.start) as usize..(end - self.start) as usize])
    }
}

#[derive(Default)]
pub struct WriteWindow {
    start: u64,
    map: Option<MmapMut>,
}

impl WriteWindow {
    pub fn reaches(&self, end: u64) -> bool {
        self.map.as_ref().is_some_and(|map| end <= self.start + map.len() as u64)
    }

    /// `offset` is at or after everything written so far.
    pub fn map(&mut self, disk: &dyn Disk, file: &File, offset: u64, length: u64) -> io::Result<()> {
        (self.start, self.map) = (offset, None);
        disk.reserve(file, offset, offset + length)?;
        // SAFETY: the range was just reserved, the trail's lock makes this the only writer,
        // and readers keep below the published length, which is at most `offset`.
        self.map = Some(unsafe { MmapOptions::new().offset(offset).len(length as usize).map_mut(file)? });
        Ok(())
    }

    /// Takes the pages that were written out of this process's memory.
    pub fn rest(&mut self) {
        // SAFETY: the mapping is shared, so the file keeps what was written, and nothing borrows from it.
        self.map.iter().for_each(|map| drop(unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) }));
    }

    /// `None` unless the window has that place.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Option<()> {
        let start = offset.checked_sub(self.start)? as usize;
        self.map.as_mut()?.get_mut(start..start + bytes.len()).map(|place| place.copy_from_slice(bytes))
    }
}
