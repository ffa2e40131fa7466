//! Follows a trail from file to file, checking every block and every join between files.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::block::{self, Unpacker};
use super::control::Control;
use super::file::{Frame, Header, Previous, TrailFile};
use super::record::Decoder;
use super::{Location, Trail, damage};
use crate::lcr::{Lcr, Position, Time};
use crate::metrics::meter;

pub enum Event<'a> {
    /// A record, and the block that holds it.
    Lcr(Lcr<'a>, Location),
    /// The next file begins. If its header says `restart`, drop the unfinished transaction.
    File(&'a Header),
    /// Nothing more is published. `wait` sleeps until there is.
    End,
}

/// The same for a reader that takes blocks whole.
pub enum Piece<'a> {
    Block(&'a [u8]),
    File(&'a Header),
    End,
}

pub struct Reader {
    trail: Trail,
    control: Control,
    generation: u32,
    /// How far the trail was written when last asked.
    limit: Option<Location>,
    level: Option<Time>,
    file: Option<TrailFile>,
    /// The block being read, and the one after it.
    block: Location,
    next: Location,
    /// The last position before `next`.
    last: Position,
    skip_to_rba: u64,
    skip_before: Position,
    /// Its user has all up to here, and so can do without files that were lost with their memory.
    held: Position,
    unpacker: Unpacker,
    decoder: Decoder,
    /// For `next_piece`.
    frame: Vec<u8>,
}

impl Reader {
    /// Reads from the block at `start`, which need not exist yet, passing over blocks that lie
    /// wholly before the position `skip_before`.
    pub fn open(trail: &Trail, start: Location, skip_before: Position) -> Result<Self> {
        Ok(Self {
            trail: trail.clone(),
            control: Control::open(trail)?,
            generation: 0,
            limit: None,
            level: None,
            file: None,
            block: start,
            next: Location { seqno: start.seqno, rba: 0 },
            last: Position::default(),
            skip_to_rba: start.rba,
            skip_before,
            held: skip_before,
            unpacker: Unpacker::default(),
            decoder: Decoder::default(),
            frame: Vec::new(),
        })
    }

    /// For a user who has more than `skip_before` says.
    pub fn holding(self, held: Position) -> Self {
        Self { held, ..self }
    }

    /// Goes back to a block that was read before.
    pub fn rewind(&mut self, to: Location) {
        self.decoder.drop_block();
        self.block = to;
        match &self.file {
            // Table ids are not reused within a file, so the definitions at hand still hold.
            Some(file) if to.seqno == self.next.seqno && to.rba >= file.start => {
                self.next = to;
                self.last = file.header.after();
            }
            _ => {
                self.file = None;
                self.next = Location { seqno: to.seqno, rba: 0 };
                self.skip_to_rba = to.rba;
            }
        }
    }

    pub(super) fn trail(&self) -> &Trail {
        &self.trail
    }

    /// The end of the last block that was read.
    pub fn location(&self) -> Location {
        self.next
    }

    /// After `Event::End`, sleeps until the writer publishes more, or for `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.control.wait(self.generation, timeout);
        let is_orphaned = self.control.generation() == self.generation && self.control.is_orphaned()?;
        ensure!(
            !is_orphaned,
            "the files of trail {} were deleted while it was being read",
            self.trail.path().display()
        );
        Ok(())
    }

    /// Unmaps what was read. For when the trail is idle.
    pub fn rest(&mut self) {
        self.file.iter_mut().for_each(|file| file.window = Default::default());
    }

    /// After `Event::End`: the source's time up to which nothing is missing. Without heartbeats, that is now.
    pub fn level(&self) -> Time {
        self.level.unwrap_or_else(Time::now)
    }

    /// Whether the writer has published more since `Event::End`.
    pub fn has_news(&self) -> bool {
        self.control.generation() != self.generation
    }

    #[inline]
    #[expect(clippy::should_implement_trait, reason = "an event borrows from the reader")]
    pub fn next(&mut self) -> Result<Event<'_>> {
        while !self.decoder.has_more() {
            if !self.is_published()? {
                return Ok(Event::End);
            }
            if let Some(file) = self.step(false)? {
                return Ok(Event::File(self.enter(file)));
            }
        }
        match self.decoder.next() {
            Some(lcr) => Ok(Event::Lcr(lcr, self.block)),
            None => {
                Err(damage(&self.trail.file_path(self.block.seqno), self.block.rba, "a record is malformed"))
            }
        }
    }

    /// Of the blocks that are to be passed over, it still yields those that define tables.
    pub fn next_piece(&mut self) -> Result<Piece<'_>> {
        self.frame.clear();
        while self.frame.is_empty() {
            if !self.is_published()? {
                return Ok(Piece::End);
            } else if let Some(file) = self.step(true)? {
                return Ok(Piece::File(self.enter(file)));
            }
        }
        Ok(Piece::Block(&self.frame))
    }

    fn step(&mut self, is_whole: bool) -> Result<Option<TrailFile>> {
        let _spell = meter::decoding();
        match self.file.as_ref().map(|file| file.is_in_memory) {
            None => self.open_surviving(self.next.seqno, self.held).map(Some),
            Some(false) => self.read_block(is_whole),
            Some(true) => self.read_block(is_whole).or_else(|error| self.read_from_disk(is_whole, error)),
        }
    }

    fn open_surviving(&mut self, seqno: u32, held: Position) -> Result<TrailFile> {
        TrailFile::open(&self.trail, seqno).or_else(|_| {
            self.skip_to_rba = 0;
            TrailFile::open(&self.trail, self.trail.surviving(seqno, held)?)
        })
    }

    /// The writer may have moved the file at hand out of memory, and gone on in it there.
    fn read_from_disk(&mut self, is_whole: bool, error: anyhow::Error) -> Result<Option<TrailFile>> {
        let (loss, seqno) = (self.trail.loss(), self.next.seqno);
        let file = TrailFile::open(&self.trail, seqno).map_err(|_| anyhow!(loss.clone()))?;
        ensure!(!file.is_in_memory, error);
        self.file = Some(file);
        self.read_block(is_whole).map_err(|_| anyhow!(loss))
    }

    fn enter(&mut self, file: TrailFile) -> &Header {
        self.next = Location { seqno: file.header.seqno, rba: file.start };
        self.last = file.header.after();
        self.decoder.next_file();
        &self.file.insert(file).header
    }

    fn is_published(&mut self) -> Result<bool> {
        if Some(self.next) >= self.limit {
            (self.generation, self.level) = (self.control.generation(), self.control.level());
            self.limit = self.trail.end_by(&self.control)?;
        }
        Ok(Some(self.next) < self.limit)
    }

    /// Moves past one block. At a seal, returns the file that follows.
    fn read_block(&mut self, is_whole: bool) -> Result<Option<TrailFile>> {
        let (Some(file), Some(limit)) = (&mut self.file, self.limit) else { return Ok(None) };
        let at = self.next;
        let damaged = |what: &dyn std::fmt::Display| damage(&self.trail.file_path(at.seqno), at.rba, what);
        let limit = if limit.seqno == at.seqno { limit.rba } else { u64::MAX };
        if crate::faults::is_broken(5) && file.frame(at.rba, limit)?.is_err() {
            self.next.rba = file.next_intact(at.rba + 1)?.unwrap_or(at.rba);
        }
        let at = self.next;
        let Frame { bytes, header, end } = file.frame(at.rba, limit)?.map_err(|problem| damaged(&problem))?;
        if at.rba < self.skip_to_rba && (self.skip_to_rba < end || header.has(block::SEAL)) {
            bail!(
                "no block starts at offset {} of trail file {}; the nearest starts at {}",
                self.skip_to_rba,
                self.trail.file_path(at.seqno).display(),
                at.rba
            );
        }
        if header.has(block::SEAL) {
            // What was read in memory that is lost now would come a second time.
            let (trail_id, may_jump) = (file.header.trail_id.clone(), !file.is_in_memory);
            let following = self.open_surviving(at.seqno + 1, self.held.max(header.last))?;
            let joins = following.header.previous == Some(Previous { last: header.last, end: at.rba })
                || may_jump
                    && following.header.quiet_since.is_some_and(|since| since <= self.held.max(header.last));
            if !joins || following.header.trail_id != trail_id {
                return Err(damage(&following.path, 0, "it does not continue the file before it"));
            }
            self.skip_to_rba = 0;
            return Ok(Some(following));
        }
        if header.first < self.last {
            return Err(damaged(&format_args!("position {} follows {}", header.first, self.last)));
        }
        let skipped = at.rba < self.skip_to_rba || header.last < self.skip_before;
        // A large change is where its first chunk is.
        self.block = if self.decoder.assembled.is_empty() { at } else { self.block };
        let is_needed = !skipped || header.has(block::DEFINES_TABLES);
        if is_needed && is_whole {
            self.frame.extend_from_slice(bytes);
        } else if is_needed {
            self.unpacker.unpack(bytes, &mut self.decoder.records).map_err(|error| damaged(&error))?;
            self.decoder.next_block(header.first).ok_or_else(|| damaged(&"a record is malformed"))?;
            while skipped && self.decoder.has_more() {
                self.decoder.next().ok_or_else(|| damaged(&"a record is malformed"))?;
            }
        }
        self.next.rba = end;
        self.last = header.last;
        Ok(None)
    }
}
