// The tab's pickers. Whatever is chosen stays listed when it has gone, so there is always a way on.

function runPickers() {
  const folders = picker("Folder", (folder) => address.go({ folder, started: "", rank: "" }));
  const runs = picker("Run", (started) => address.go({ started, rank: "" }));
  const ranks = picker("Rank", (rank) => address.go({ rank }));
  let known = { folders: [] };

  function offer(control, options, chosen, fewest) {
    const isGone = Boolean(chosen) && !options.some(([value]) => value === chosen);
    const all = isGone ? [...options, [chosen, `${chosen} (not found)`]] : options;
    control.show(all, chosen ?? all[0]?.[0], all.length >= fewest || Boolean(chosen));
  }

  // `news` holds any of `folders`, `runs` and `ranks`.
  function show(news = {}) {
    const { folder, started, rank } = address.chosen;
    if (folder !== known.folder) known = { folder, folders: known.folders, runs: [], ranks: [] };
    Object.assign(known, news);
    const plainly = (values = []) => values.map((value) => [String(value), String(value)]);
    const named = (run) => [run.key, `${run.number}: ${moment(run.started)}, ${run.name}`];
    offer(folders, plainly(known.folders), folder, 1);
    offer(runs, [["", "Newest"], ...(known.runs ?? []).map(named).reverse()], started, 3);
    offer(ranks, known.ranks?.length ? plainly(known.ranks) : [["", "Lowest"]], rank, 2);
  }
  return { roots: [folders.root, runs.root, ranks.root], show };
}
