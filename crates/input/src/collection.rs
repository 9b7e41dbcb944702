//! Folders and tar archives. An archive is read as it streams by, and never unpacked.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::limits::Metered;
use super::sosreport::{self, Part};
use super::text::TextReader;
use super::{Kind, Loader, pieces, sniff};

/// A file of an unknown collection that is larger than this is taken for a log.
const LARGEST_OUTPUT: u64 = 16 << 20;
/// Room for one entry's headers, long name and padding.
const LONGEST_HEADERS: u64 = 1 << 20;

/// Whether it is an sosreport may only show late; its other files are read until then, and then forgotten.
struct Collection<'l> {
    loader: &'l mut Loader,
    depth: usize,
    is_sosreport: bool,
    /// The process whose `net` folder is read. Another's could be of another namespace.
    sos_pid: Option<String>,
    as_sosreport: TextReader,
    as_loose_files: TextReader,
    recordings_before: usize,
}

impl<'l> Collection<'l> {
    fn new(loader: &'l mut Loader, depth: usize) -> Self {
        let recordings_before = loader.loaded.recordings.len();
        Self {
            loader,
            depth,
            is_sosreport: false,
            sos_pid: None,
            as_sosreport: TextReader::of_one_moment(),
            as_loose_files: TextReader::default(),
            recordings_before,
        }
    }

    fn part<'p>(&mut self, path: &'p str) -> Part<'p> {
        match sosreport::behind_proc_net(path).filter(|_| self.is_sosreport) {
            Some((pid, inner)) if self.sos_pid.get_or_insert_with(|| pid.to_owned()) == pid => {
                Part::Output(inner)
            }
            _ => sosreport::part(path),
        }
    }

    fn wants(&mut self, path: &str) -> bool {
        !self.is_sosreport || self.part(path) != Part::Other
    }

    fn read(&mut self, path: &str, size: u64, input: &mut dyn Read) -> Result<()> {
        let part = self.part(path);
        let budget = &mut self.loader.budget;
        match part {
            Part::Log(inner) => pieces::search_log(&mut self.as_sosreport, input, inner)?,
            Part::Output(inner) => {
                pieces::read_if_known(
                    &mut self.as_sosreport,
                    input,
                    inner,
                    &sosreport::source_of(inner),
                    budget,
                )?;
            }
            Part::Other => match sniff(input)? {
                (Kind::Other, mut input) if size > LARGEST_OUTPUT => {
                    pieces::search_log(&mut self.as_loose_files, &mut input, path)?
                }
                (Kind::Other, mut input) => {
                    pieces::read_if_known(
                        &mut self.as_loose_files,
                        &mut input,
                        path,
                        &sosreport::source_of(path),
                        budget,
                    )?;
                }
                (Kind::Recording, mut input) => {
                    self.loader.stream(&mut input, path, self.depth + 1)?
                }
                // Reports of several hosts come packed inside one more archive.
                (_, mut input) if path.contains(".tar") || path.ends_with(".tgz") => {
                    self.loader.stream(&mut input, path, self.depth + 1)?
                }
                _ => {}
            },
        }
        Ok(())
    }

    fn finish(self) -> Result<()> {
        let loaded = &mut self.loader.loaded;
        // Whole files of known commands leave unread only what does not matter.
        loaded.recordings.extend(self.as_sosreport.finish().recordings);
        if !self.is_sosreport {
            loaded.add(self.as_loose_files.finish());
        }
        ensure!(
            loaded.recordings.len() > self.recordings_before,
            "no file in it holds network counters that are recognised"
        );
        Ok(())
    }
}

pub fn read_folder(loader: &mut Loader, folder: &Path) -> Result<()> {
    let mut collection = Collection::new(loader, 0);
    collection.is_sosreport = folder.join("sos_commands").is_dir();
    // Links are not followed: in a report from elsewhere they point into this host.
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let entry = entry?;
        let path = entry.path().strip_prefix(folder)?.to_string_lossy();
        collection.is_sosreport |= sosreport::is_mark(&path);
        collection.loader.budget.spend_entry(&path, 0)?;
        if entry.file_type().is_file() && collection.wants(&path) {
            let mut read = || {
                collection.read(
                    &path,
                    fs::metadata(entry.path())?.len(),
                    &mut File::open(entry.path())?,
                )
            };
            read().with_context(|| format!("in {path}"))?;
        }
    }
    collection.finish()
}

pub fn read_tar(loader: &mut Loader, input: &mut dyn Read, depth: usize) -> Result<()> {
    // The tar reader holds a long name in memory, however long the archive says that it is.
    let allowed = Cell::new(LONGEST_HEADERS);
    let mut archive = tar::Archive::new(Metered::new(input, |total| match total > allowed.get() {
        true => Err(format!(
            "an entry's name is longer than the limit of {} MiB",
            LONGEST_HEADERS >> 20
        )),
        false => Ok(()),
    }));
    let mut collection = Collection::new(loader, depth);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (path, size) =
            (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry.size());
        collection.loader.budget.spend_entry(&path, size)?;
        allowed.set(entry.raw_file_position() + size + LONGEST_HEADERS);
        collection.is_sosreport |=
            sosreport::is_mark(&path) || path.starts_with("sosreport-") && !path.contains(".tar");
        if entry.header().entry_type().is_file() && collection.wants(&path) {
            collection.read(&path, size, &mut entry).with_context(|| format!("in {path}"))?;
        }
    }
    collection.finish()
}
