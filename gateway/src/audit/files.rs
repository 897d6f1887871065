//! The audit trail's files. They are numbered and never renamed, so that a reader can follow them.

use std::{
    ffi::OsStr,
    fs::{self, File, OpenOptions},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use memchr::{memchr, memrchr};

use crate::{config::Config, state};

/// The trail has this many files. The oldest goes as a whole, so with fewer much of the room would be unused.
const FILE_COUNT: u64 = 8;
/// A file is read backwards in blocks of this many bytes.
const BLOCK_BYTES: u64 = 64 << 10;

/// Returns the numbers of the files in `dir`, oldest first.
pub(super) fn numbers(dir: &Path) -> io::Result<Vec<u64>> {
    let entries = match fs::read_dir(dir) {
        Ok(entries) => entries,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    let mut numbers: Vec<_> = entries.flatten().filter_map(|entry| number_in(&entry.file_name())).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn number_in(file_name: &OsStr) -> Option<u64> {
    file_name.to_str()?.strip_prefix("audit-")?.strip_suffix(".jsonl")?.parse().ok()
}

pub(super) fn path(dir: &Path, number: u64) -> PathBuf {
    dir.join(format!("audit-{number:06}.jsonl"))
}

/// Returns the whole lines of a file from `offset` on.
pub(super) fn whole_lines(dir: &Path, number: u64, offset: u64) -> io::Result<Vec<u8>> {
    read(dir, number, offset..u64::MAX)
}

/// Returns the offset and the text of the last block of whole lines before `end`. It is empty only at the start of the
/// file.
pub(super) fn lines_before(dir: &Path, number: u64, end: u64) -> io::Result<(u64, Vec<u8>)> {
    let file_length = fs::metadata(path(dir, number)).map_or(0, |metadata| metadata.len());
    let end = end.min(file_length);
    let mut block_length = BLOCK_BYTES;
    loop {
        let start = end.saturating_sub(block_length);
        let mut lines = read(dir, number, start..end)?;
        if start == 0 {
            return Ok((0, lines));
        }
        // The block probably begins in the middle of a line.
        let first_whole = memchr(b'\n', &lines).map_or(0, |newline| newline + 1);
        if first_whole < lines.len() {
            return Ok((start + first_whole as u64, lines.split_off(first_whole)));
        }
        block_length *= 2;
    }
}

/// Reads up to the last line break in `range`. Another process may be in the middle of a line, or have just removed the
/// file.
fn read(dir: &Path, number: u64, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut file = match File::open(path(dir, number)) {
        Ok(file) => file,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(range.start))?;
    file.take(range.end - range.start).read_to_end(&mut bytes)?;
    bytes.truncate(memrchr(b'\n', &bytes).map_or(0, |newline| newline + 1));
    Ok(bytes)
}

/// How large the trail may be.
#[derive(Clone, Copy)]
pub(super) struct SizeLimit {
    pub bytes: u64,
    /// This is true if the limit is meant for every process, and so may cut what a larger one has let grow.
    pub may_shrink: bool,
}

/// The right to write the trail, which one process has at a time.
pub(super) struct TrailWriter<'a> {
    dir: &'a Path,
    limit: SizeLimit,
    _lock: File,
}

impl<'a> TrailWriter<'a> {
    pub fn lock(dir: &'a Path, limit: SizeLimit) -> io::Result<Self> {
        state::create_dir(dir)?;
        let lock = open(&dir.join("audit.lock"))?;
        lock.lock()?;
        Ok(Self { dir, limit, _lock: lock })
    }

    /// Moves whole lines from `lines` to the trail. What is left there was not written.
    pub fn append(&self, lines: &mut Vec<u8>) -> io::Result<()> {
        let mut older = numbers(self.dir)?;
        let mut number = older.pop().unwrap_or(1);
        while !lines.is_empty() {
            let mut file = open(&path(self.dir, number))?;
            let length = file.seek(SeekFrom::End(0))?;
            let fitting = self.fitting_bytes(lines, length)?;
            if fitting == 0 {
                older.push(number);
                number += 1;
                self.remove_oldest(&mut older)?;
                continue;
            }
            if let Err(error) = append_lines(&mut file, length, &lines[..fitting]) {
                // These lines will be written again.
                file.set_len(length)?;
                return Err(error);
            }
            lines.drain(..fitting);
        }
        Ok(())
    }

    /// Returns how many bytes of whole lines fit in a file of this length. An empty file takes a line of any length.
    fn fitting_bytes(&self, lines: &[u8], file_length: u64) -> io::Result<usize> {
        let mut file_limit = self.limit.bytes / FILE_COUNT;
        if file_length + lines.len() as u64 >= file_limit {
            file_limit = self.shared_file_limit()?;
        }
        // One byte is kept for the line break that may have to end a torn line.
        let room = file_limit.saturating_sub(file_length + 1).min(lines.len() as u64) as usize;
        let mut last_newline = memrchr(b'\n', &lines[..room]);
        if last_newline.is_none() && file_length == 0 {
            last_newline = memchr(b'\n', lines);
        }
        Ok(last_newline.map_or(0, |newline| newline + 1))
    }

    /// Removes the oldest of the files with these numbers, until there is room for one more.
    fn remove_oldest(&self, numbers: &mut Vec<u64>) -> io::Result<()> {
        let surplus = numbers.len().saturating_sub(FILE_COUNT as usize - 1);
        for number in numbers.drain(..surplus) {
            fs::remove_file(path(self.dir, number))?;
        }
        Ok(())
    }

    /// Returns how large a file may grow, given the other processes. A file that is over this process's limit shows that
    /// another has a larger one, and its records are not ours to cut.
    fn shared_file_limit(&self) -> io::Result<u64> {
        let own_limit = self.limit.bytes / FILE_COUNT;
        let mut largest = 0;
        for number in numbers(self.dir)? {
            largest = largest.max(fs::metadata(path(self.dir, number))?.len());
        }
        if self.limit.may_shrink || largest <= own_limit {
            return Ok(own_limit);
        }
        // The other's files may not be full yet.
        let default_limit = (u64::from(Config::default().audit_max_mb) << 20) / FILE_COUNT;
        Ok(largest.max(default_limit))
    }
}

/// Appends `lines` to a file of this length. A crash may have left half a line there, which would swallow the next.
fn append_lines(file: &mut File, length: u64, lines: &[u8]) -> io::Result<()> {
    if length > 0 {
        let mut last_byte = [0];
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last_byte)?;
        if last_byte != [b'\n'] {
            file.write_all(b"\n")?;
        }
    }
    file.write_all(lines)
}

/// Opens a file that only this user can read, and makes it if there is none.
fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true).create(true).truncate(false).open(path)
}
