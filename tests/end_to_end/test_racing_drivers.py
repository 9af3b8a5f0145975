from tests.support.project import output, slow_in_buckets


@slow_in_buckets
def test_four_drivers_run_each_step_once(anywhere):
    width, depth = (6, 2) if "://" in anywhere.prefix else (10, 5)  # A worker takes a second to load a bucket's client.
    anywhere.write(f"""
        layer = [step(f"s0-{{n}}") for n in range({width})]
        for depth in range(1, {depth}):
            layer = [step(f"s{{depth}}-{{n}}", layer[n], layer[n - 3]) for n in range({width})]
        note("ready")
        while open("ran.log").read().count("ready") < 4:
            time.sleep(0.005)
        executor_main(layer)
    """)
    runs = [run.finish() for run in [anywhere.start() for _ in range(4)]]
    names = sorted(f"s{layer}-{n}" for layer in range(depth) for n in range(width))
    assert anywhere.ran() == ["ready"] * 4 + names
    assert sorted(name for run in runs for name, state in run.states.items() if state == "done") == names
    assert sum("done" in run.states.values() for run in runs) > 1
    assert output(runs[0]["s1-4"]) == "s1-4(0,s0-4(0),s0-1(0))"
