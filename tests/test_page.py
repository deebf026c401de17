"""report.html, driven in headless Chromium."""

import base64
import contextlib
import io
import os
import re
import shutil
import signal
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import load_file

import forked
import parity as package
import tracing
from helpers import breach, edit_weights, shallow, stages, wait_for
from test_gate import FAULTY, SOUND, known
from test_robustness import QUICK, hang_in_the_second_layer

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = "</script><img src=x onerror=alert(1)> ../../`|\x1b[31m\u202e&\"'\n# [a](b)"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        executable = os.environ.get("CHROMIUM") or shutil.which("chromium")
        assert executable, "install Chromium, or set CHROMIUM to its path"
        yield playwright.chromium.launch(executable_path=executable, args=QUIET)


@contextlib.contextmanager
def opened(browser, result, file="report.html", address="", **options):
    page, problems, folder = browser.new_page(**options), [], result.out.as_uri()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("request", lambda request: request.url.startswith((folder, "data:")) or problems.append(request.url))
    page.goto(f"{folder}/{file}{address}")
    yield page
    page.close()
    assert problems == []


def listed(page):
    return page.locator("nav button:visible .name").all_inner_texts()


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    for drawing in page.locator(".chart:visible, .grid:visible").all():
        expect(drawing).to_have_attribute("width", re.compile(r"^3[0-5]\d$"))
    heights = page.locator("svg text:visible").evaluate_all("all => all.map(t => t.getBoundingClientRect().height)")
    assert min(heights, default=11) >= 11


@pytest.fixture
def spoiled(judge_trace):
    """Judges Hugging Face's own model, in which `spoil` changes the output of one module in place."""

    def call(folder, calls, module, spoil, *words):
        def hook(_, args, output):
            spoil(output)

        model = tracing.load(folder)
        model.get_submodule(module).register_forward_hook(hook)
        return judge_trace(folder, tracing.record_calls(model, calls), "--no-diagnosis", "--no-below-floor", *words)

    return call


def tints(page):
    """The square, in patches, of each tint on each picture."""
    corners = "svg => [...svg.querySelectorAll('rect')].map(r => [r.y, r.x].map(v => Math.floor(v.baseVal.value)))"
    return [view.evaluate(corners) for view in page.get_by_role("img", name="Error by patch").all()]


def test_the_page_marks_the_suspect_and_folds_what_did_not_fit(judge_trace, tiny, browser):
    model, is_second_head = tracing.load(tiny("llama")), torch.arange(64) // 16 == 1
    attention = model.model.layers[0].self_attn
    attention.o_proj.register_forward_pre_hook(lambda _, args: args[0] + is_second_head * torch.randn_like(args[0]))
    result = judge_trace(tiny("llama"), tracing.record_calls(model, [{"input_ids": tracing.IDS.expand(2, -1)}]))
    with opened(browser, result) as page:
        expect(page.locator("h1")).to_contain_text("Where: the error comes through head 1")
        expect(page.locator(".parts .fail")).to_have_text("✗ self_attn.o_proj")
        for unit in ("head 1", "sequence", "position"):
            expect(page.get_by_role("img", name=f"The worst is {unit}")).to_be_visible()
        expect(page.get_by_text("does not fit").first).to_be_hidden()
        page.get_by_text("What did not fit").click()
        expect(page.get_by_text("does not fit").first).to_be_visible()
        assert_fits_a_phone(page)


def test_a_breach_is_on_the_first_screen_and_every_stage_opens(parity, browser):
    result = parity("run", *shallow("qwen2_5_vl"), "--fault", "full-attention-everywhere")
    with opened(browser, result) as page:
        for words in ("FAIL", "vision.layer.0 is", "Cause (confirmed)", "--fault full-attention-everywhere"):
            expect(page.locator("header").get_by_text(words).first).to_be_in_viewport()
        expect(page.locator("#detail h2")).to_contain_text("vision.layer.0")
        expect(page.get_by_role("img", name="Error by patch").locator("rect")).to_have_count(192)

        page.get_by_role("tab", selected=True).press("ArrowLeft")
        expect(page.get_by_role("tab", selected=True)).to_contain_text("single_window")
        expect(page.locator("#detail")).to_contain_text("margin")
        page.keyboard.press("Tab")
        page.keyboard.press("Home")
        expect(page.locator("#detail img")).to_be_visible()
        for stage in result.report["cases"][0]["stages"]:
            assert stage["name"] in page.locator("#detail h2").inner_text()
            page.keyboard.press("ArrowDown")
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    with opened(browser, result, color_scheme="dark") as page:
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("resize-filter", "Difference, times 8"),
        ("position-routing", "reference"),
        ("class-token", "Error by patch"),
        ("normalise-constants", "Error by patch"),
        ("gqa-order", "Error by token"),
    ],
)
def test_pixels_integers_and_tiles_have_their_own_views(parity, browser, fault, shown):
    with opened(browser, parity("run", "--family", "llava", "--golden", "--fault", fault)) as page:
        expect(page.locator("#detail section").get_by_text(shown).first).to_be_visible()


def test_the_patches_of_a_split_picture_are_drawn_on_each_tile(parity, browser):
    result = parity("run", "--family", "smolvlm", "--golden", "--fault", "normalise-constants")
    shape = stages(result, "fail")[breach(result, "patches")["stage"]]["detail"]["shape"]
    with opened(browser, result) as page:
        views = page.get_by_role("img", name="Error by patch")
        expect(views.locator("image")).to_have_count(np.prod(shape[:-3]).item())
        expect(views.last.locator("rect").first).to_be_visible()


def test_the_address_the_search_and_the_keys_lead_round_a_run(parity, browser):
    result = parity("run", "--family", "qwen2_vl", "--golden", "--fault", "mrope-delta-lost", "--keep-going")
    breaches = [breach(result), *result.report["later_breaches"]]
    with opened(browser, result, address="#case=text_only&stage=kv.1.key") as page:
        heading = page.locator("#detail h2")
        expect(heading).to_have_text("PASS kv.1.key")
        expect(heading).to_be_in_viewport()
        expect(page.get_by_role("tab", selected=True)).to_contain_text("text_only")
        current = page.locator("nav [aria-current]")
        for key in ("Alt+ArrowDown", "Control+ArrowDown", "ArrowDown"):
            current.press(key)
        assert page.url.endswith("#case=text_only&stage=kv.1.value")
        page.reload()
        expect(heading).to_contain_text("kv.1.value")
        page.go_back()
        expect(heading).to_contain_text("kv.1.key")

        links = page.locator("header .breaches a")
        assert sorted(links.all_inner_texts()) == sorted(found["stage"] for found in breaches)
        links.first.click()
        expect(heading).to_have_text(f"FAIL {breaches[0]['stage']}")
        case = next(case for case in result.report["cases"] if case["name"] == breaches[0]["case"])
        page.get_by_label("Filter stages").select_option("Failed or not judged")
        assert listed(page) == [stage["name"] for stage in case["stages"] if stage["status"] != "pass"]
        page.get_by_label("Filter stages").select_option("All stages")
        page.get_by_role("searchbox").fill("Vision.layer")
        assert listed(page) == ["vision.layer.0", "vision.layer.1"]

        # The prompt is right and every step after it is wrong.
        cells = page.get_by_role("img", name="Decode steps by layers").locator(".cell")
        steps = len(case["tokens"])
        assert [cell.get_attribute("class") for cell in cells.all()[:steps]] == ["cell pass"] + ["cell fail"] * (
            steps - 1
        )
        cells.nth(2).click()
        expect(heading).to_contain_text("decode.1.")
        assert_fits_a_phone(page)
    with opened(browser, result, address="#case=text_only&stage=absent") as page:
        expect(page.get_by_role("alert")).to_have_text("This page has no stage absent.")


def test_a_pass_opens_on_what_came_nearest_to_a_limit_in_any_case(parity, browser):
    result = parity("run", "--family", "llava", "--golden")
    shares = {
        (case["name"], stage["name"]): max(one["ratio"] / one["limit"] for one in stage["statistics"])
        for case in result.report["cases"]
        for stage in case["stages"]
        if "statistics" in stage
    }
    case, stage = max(shares, key=shares.get)
    with opened(browser, result) as page:
        nearest = page.locator("section", has_text="Nearest to a limit")
        expect(nearest.locator("li").first).to_contain_text(f"{shares[case, stage]:.2f}x {stage} in {case}")
        for title in ("Nearest to a limit", "Covered", "Taken on trust"):
            expect(page.get_by_role("heading", name=title, exact=True)).to_be_in_viewport()
        expect(page.locator("#detail h2")).to_contain_text(stage)
        nearest.get_by_role("button", name="Show all").click()
        expect(nearest.locator("li")).to_have_count(sum(share > 0 for share in shares.values()))
        assert not re.search(r"and \d+ more", page.inner_text("main"))


def test_a_breach_in_one_row_shows_the_statistic_that_decides(spoiled, browser, shared_checkpoint):
    ids = torch.arange(400)[None] * 7 % 300

    def spoil_one_row(output):
        output[0, 123] += torch.randn(output.shape[-1], generator=torch.manual_seed(0)) * output[0, 123].std() * 2e-5

    result = spoiled(shared_checkpoint("llama"), [{"input_ids": ids}], "model.layers.0", spoil_one_row)
    stage = next(stage for stage in result.report["cases"][0]["stages"] if stage["status"] == "fail")
    shares = {one["name"]: one["ratio"] / one["limit"] for one in stage["statistics"]}
    assert shares["whole tensor"] < 1 < shares["worst row"]
    with opened(browser, result) as page:
        expect(page.locator("h1")).to_contain_text("its noise floor in row 123")
        for place in ("nav [aria-current]", "svg.chart:visible"):
            expect(page.locator(place)).to_contain_text(f"{shares['worst row']:.2f}x")
        assert float(page.locator("circle.fail").get_attribute("cy")) < float(
            page.locator(".limit").get_attribute("y1")
        )


def test_a_traces_error_is_drawn_on_its_tokens_and_its_steps(spoiled, browser, shared_checkpoint):
    folder, gains = shared_checkpoint("llama"), iter([1.5, 1, 1, 1.001, 1.1])
    ids = transformers.AutoTokenizer.from_pretrained(folder)("Q: 7?", return_tensors="pt").input_ids
    calls = [{"input_ids": ids}, *[{"input_ids": ids[:, -1:]}] * 4]
    result = spoiled(
        folder, calls, "model.layers.1", lambda output: output[0, -2:][0].mul_(next(gains)), "--keep-going"
    )
    with opened(browser, result) as page:
        assert page.locator(".token.wrong").all_inner_texts() == ["7"]
        assert "".join(page.locator(".token").all_inner_texts()).endswith("Q: 7?")
        row = page.locator(".cell", has_text=re.compile(r"model\.layers\.1:"))
        states = [cell.get_attribute("class").split()[1] for cell in row.all()]
        assert states == ["fail", "pass", "pass", "fail", "fail"]
        assert float(row.nth(3).get_attribute("fill-opacity")) < float(row.nth(4).get_attribute("fill-opacity"))
        assert_fits_a_phone(page)


@pytest.mark.parametrize(
    ("family", "module", "row", "place"),
    [
        # Before the windows, the fifth group of four patches. Inside them, the first of the window's second row.
        ("qwen2_5_vl", "model.visual.patch_embed", 16, [0, 8]),
        ("qwen2_5_vl", "model.visual.blocks.0", 16, [2, 0]),
        ("youtu_vl", "visual.blocks.0", 3, [1, 1]),
        # After the class token, in a tile of six by six.
        ("llava", "model.vision_tower.encoder.layers.0", 9, [1, 2]),
    ],
)
def test_a_traces_error_is_drawn_on_its_rebuilt_picture(
    parity, judge_trace, browser, shared_checkpoint, tmp_path, family, module, row, place
):
    folder, picture = shared_checkpoint(family), PIL.Image.new("RGB", (448, 448))
    picture.paste((255, 255, 255), (224, 0, 448, 224))
    picture.save(tmp_path / "corner.png")
    parity("capture", "--model", folder, "--image", "corner.png", "--prompt", "Hi", "--out", "captured")
    trace = {name: tensor.clone() for name, tensor in load_file(tmp_path / "captured").items()}
    if f"{module}.proj" in trace:
        trace[module] = trace.pop(f"{module}.proj").flatten(1)
    trace[module].view(-1, trace[module].shape[-1])[row] += 1
    result = judge_trace(folder, trace, "--no-diagnosis", "--no-below-floor")
    assert breach(result, module)
    with opened(browser, result) as page:
        assert tints(page) == [[place]]
        address = page.locator("#detail image").get_attribute("href")
    rebuilt = PIL.Image.open(io.BytesIO(base64.b64decode(address.split(",")[1])))
    quarters = np.asarray(rebuilt.convert("L").resize((2, 2), PIL.Image.BOX))
    assert np.abs(quarters - np.array([[0, 255], [0, 0]])).max() < 20


def test_pictures_of_different_sizes_in_one_padded_batch_are_drawn_apart(spoiled, browser, tmp_path):
    torch.manual_seed(0)
    sizes = {key: value for key, value in tracing.SIZES.items() if key != "vocab_size"}
    config = transformers.Siglip2VisionConfig(**sizes, patch_size=4, num_patches=16, vision_use_head=False)
    transformers.Siglip2VisionModel(config).save_pretrained(tmp_path / "tower")
    shapes = torch.tensor([[3, 4], [2, 3]])
    inputs = {
        "pixel_values": torch.randn(2, 12, 48),
        "pixel_attention_mask": (torch.arange(12) < shapes.prod(1, keepdim=True)).long(),
        "spatial_shapes": shapes,
    }
    result = spoiled(tmp_path / "tower", [inputs], "encoder.layers.0", lambda output: output[1, 4].add_(1))
    with opened(browser, result) as page:
        assert tints(page) == [[], [[1, 1]]]


def test_a_sound_trace_says_what_was_trusted_ruled_out_and_not_covered(judge_trace, browser, tiny):
    model = tracing.load(tiny("llama"))
    trace = tracing.record_calls(model, [{"input_ids": tracing.IDS}], ["model.layers.0"])
    tensors = tracing.tensors_of(trace, tiny("llama").parent)
    result = judge_trace(
        tiny("llama"), {name: tensors[name] for name in ("input.input_ids", "model.layers.0")}, "--partial"
    )
    report = result.report
    lists = {
        "Taken on trust": report["trusted"],
        "Not covered": report["uncovered"],
        "Ruled out below": [fault["detail"] for fault in report["below_floor"]["ruled_out"]],
    }
    with opened(browser, result) as page:
        expect(page.locator("h1")).to_contain_text("PASS")
        for title, items in lists.items():
            section = page.locator(".overview section", has_text=title)
            expect(section).to_be_in_viewport()
            for more in section.get_by_role("button").all():
                more.click()
            expect(section.locator("li")).to_contain_text(items)
        assert not re.search(r"and \d+ more", page.inner_text("main"))


def test_weights_are_shown_as_layers_by_tensors(parity, browser, checkpoint):
    folder, converted = checkpoint("llama"), checkpoint("llama", "converted")
    wrong = "model.layers.1.mlp.up_proj.weight"
    edit_weights(converted, lambda tensors: tensors | {wrong: tensors[wrong] * 2})
    result = parity("weights", "--model", folder, converted / "model.safetensors", "--keep-going", "--out", "out")
    with opened(browser, result) as page:
        grid = page.get_by_role("img", name="Layers by tensors")
        expect(grid.locator(".cell")).to_have_count(sum(name.startswith("weights.") for name in stages(result)))
        first, second = grid.locator(".cell", has_text="mlp.up_proj").all()
        assert (first.get_attribute("y"), second.get_attribute("class")) == (second.get_attribute("y"), "cell fail")
        first.click()
        expect(page.locator("#detail h2")).to_have_text("PASS weights.model.layers.0.mlp.up_proj.weight")
        assert_fits_a_phone(page)


def test_compare_shows_the_elements_that_failed(parity, browser, tmp_path):
    values, ids = np.full((48, 64), 1e4), np.arange(5000)
    values[40:] = 1
    wrong_values, wrong_ids = values * 1.0005, ids.copy()
    wrong_values[45, 9], wrong_ids[[7, 4321]] = 1.5, -1
    np.savez(tmp_path / "a", values=values, ids=ids)
    np.savez(tmp_path / "b", values=wrong_values, ids=wrong_ids)
    result = parity("compare", "a.npz", "b.npz", "--atol", 0, "--rtol", 1e-3, "--keep-going")
    for stage, places in (("values", ["[45, 9]"]), ("ids", ["[7]", "[4321]"])):
        with opened(browser, result, address=f"#stage={stage}") as page:
            failed = page.locator("section", has_text="Elements that failed")
            assert failed.locator("tbody td:first-child").all_inner_texts() == places
            marked = page.get_by_role("img", name="Largest error").locator('rect:not([fill="var(--calm)"])')
            expect(marked).to_have_count(len(places))
            expect(page.locator("nav button", has_text="values")).to_contain_text("500x")
            assert_fits_a_phone(page)


def test_a_gates_pages_agree_with_its_index_and_link_back(parity, browser, tmp_path):
    mixed = FAULTY.replace('"bug"', '"mixed"')
    config = SOUND + FAULTY + mixed + '[[run]]\nmodels = ["./absent"]\n'
    (tmp_path / "parity.toml").write_text(config.replace('fault = "tied-head"\n', ""))
    earlier = parity("gate")
    (tmp_path / "parity.toml").write_text(
        config + known("*logits") + known("logits", "mixed-*") + known("logits", "q*")
    )
    result = parity("gate", "--baseline", earlier.out)
    with opened(browser, result, "index.html") as page:
        assert page.locator("td .badge").all_inner_texts() == ["PASS", "STALE", "KNOWN", "FAIL", "REFUSED"]
        for run, headline in (
            ("qwen2-golden", "STALE The known breach at logits no longer happens"),
            ("bug-llama-golden", "KNOWN logits is .* Known: upstream ties it"),
            ("mixed-llama-golden", "FAIL decode.0.logits is"),
        ):
            page.get_by_role("link", name=run).click()
            expect(page.locator("h1")).to_contain_text(re.compile(f"^{headline}"))
            page.get_by_role("link", name="Index").click()
        expect(page.get_by_role("row", name="mixed-llama-golden")).to_contain_text("it fails now")
        assert_fits_a_phone(page)
        assert min(page.locator("td:last-child").evaluate_all("all => all.map(cell => cell.clientWidth)")) > 300

        page.get_by_role("link", name="mixed-llama-golden").click()
        expect(page.locator("#detail h2")).to_have_text("FAIL decode.0.logits")
        expect(page.locator("header")).to_contain_text("it fails now")
        chart = page.locator("svg.chart:visible")
        expect(chart.locator("circle.known")).to_have_count(1)
        expect(chart.locator("circle.ring").first).to_be_visible()

    merged = parity("report", result.out, earlier.out, "--out", tmp_path)
    with opened(browser, merged, "index.html") as page:
        page.get_by_role("link", name="bug-llama-golden").first.click()
        page.locator("nav button").first.click()
        page.reload()
        page.get_by_role("link", name="Index").click()
        assert page.url == (tmp_path / "index.html").as_uri()


def test_a_stopped_run_leads_with_its_cause_gives_one_figure_and_blames_no_input(parity, browser):
    result = parity("run", *shallow("llama"), "--case", "text_only", "--fault", "gqa-order")
    with opened(browser, result) as page:
        headline = page.locator("h1").inner_text()
        assert re.match(r"FAIL text\.layer\.0 is wrong\. Cause \(confirmed\)", headline)
        assert len(re.findall(r"\d(?:e\d+)?x\b", headline)) == 1
        assert ("no decode step" in page.inner_text("main"), "--keep-going" in page.inner_text("header")) == (
            False,
            True,
        )


def test_compare_tells_large_integers_apart_and_gives_no_infinite_share(parity, browser, tmp_path):
    ids, masked = np.full(200, 2**60), np.concatenate([np.full(990, 1e3), np.full(20, 1e-2), [2e3]])
    np.savez(tmp_path / "a", ids=ids, masked=masked, values=np.ones(4))
    np.savez(tmp_path / "b", ids=ids + (np.arange(200) == 150), masked=masked, values=np.array([1, 1, np.inf, 1]))
    result = parity("compare", "a.npz", "b.npz", "--keep-going")
    assert f"actual {2**60 + 1}, reference {2**60}" in result.stdout
    assert not re.search(r"(?i)infx|nanx|\b1 (were|stages)", result.stdout + (result.out / "summary.md").read_text())
    with opened(browser, result) as page:
        around = page.locator("section", has_text="Values around the first difference")
        assert around.locator("b.fail").all_inner_texts() == [str(2**60 + 1), str(2**60)]
        expect(page.locator("section", has_text="Elements that failed")).to_contain_text(str(2**60 + 1))
        expect(page.locator("header")).to_contain_text("or less where the sizes are far apart")
        page.locator("nav button", has_text="masked").click()
        expect(page.locator("#detail")).to_contain_text("atol 1e-9,")
        assert "infx" not in page.inner_text("main").lower()


def test_a_module_that_a_step_leaves_out_is_not_also_covered(judge_trace, browser, tiny, tmp_path):
    tensors = tracing.tensors_of(
        tracing.record_calls(tracing.load(tiny("llama")), tracing.prompt_and_steps(2)), tmp_path
    )
    kept = {name: tensor for name, tensor in tensors.items() if not re.match(r"step\.2\.(lm_head|output)", name)}
    with opened(browser, judge_trace(tiny("llama"), kept, "--no-below-floor")) as page:
        for more in page.locator(".overview").get_by_role("button", name="Show all").all()[::-1]:
            more.click()
        covered, uncovered = (
            page.locator(".overview section", has=page.get_by_role("heading", name=title, exact=True)).locator("li")
            for title in ("Covered", "Not covered")
        )
        assert ("model.layers.1" in covered.all_inner_texts(), "lm_head" in covered.all_inner_texts()) == (True, False)
        assert "lm_head in step 2" in uncovered.all_inner_texts()


def test_an_interrupted_run_opens_where_it_stopped(browser, tmp_path):
    running = forked.Running(*QUICK, "--out", "out", cwd=tmp_path, before=hang_in_the_second_layer)
    wait_for((tmp_path / "hanging").exists)
    os.kill(running.process.pid, signal.SIGINT)
    result = running.wait(60)
    with opened(browser, result) as page:
        expect(page.locator("#detail h2")).to_have_text(f"NOT RUN {next(iter(stages(result, 'not_run')))}")


def test_a_long_run_stays_under_the_size_limit_and_its_dots_links_and_search_lead_right(parity, browser, tmp_path):
    tensors = {f"t.{at}": np.linspace(1, 2, 768).reshape(24, 32) for at in range(2000)}
    tensors |= {f"u.{at}.{'long' * 500}": np.ones(1) for at in range(400)}
    np.savez(tmp_path / "a", **tensors)
    near = {name: values * (1 + 3e-10) for name, values in tensors.items()}
    np.savez(tmp_path / "b", **near | {"t.1500": tensors["t.1500"] * 2})
    result = parity("compare", "a.npz", "b.npz", "--keep-going")
    assert (result.out / "report.html").stat().st_size < 5e6
    with opened(browser, result, address="#stage=t.3") as page:
        heading = page.locator("#detail h2")
        expect(page.locator("header")).to_contain_text("to stay under 5 MB this page leaves out")
        dot = page.locator("circle.fail")
        dot.scroll_into_view_if_needed()
        box = dot.bounding_box()
        page.mouse.click(box["x"] + box["width"] - 1, box["y"] + box["height"] / 2)
        expect(heading).to_have_text("FAIL t.1500")
        expect(page.get_by_role("img", name="Largest error")).to_be_visible()

        page.set_viewport_size({"width": 1280, "height": 300})
        page.evaluate("scrollTo(0, 0); document.activeElement.blur(); location.hash = 'stage=t.7'")
        expect(heading).to_have_text("PASS t.7")
        expect(page.locator("#detail")).to_be_in_viewport()
        expect(page.locator("#detail")).to_be_focused()


def test_the_search_covers_every_case_and_enter_takes_an_exact_name(parity, browser, tmp_path):
    result = parity("run", "--family", "llava", "--golden", "--case", "wide_image", "--case", "text_only")
    with opened(browser, result, address="#case=text_only") as page:
        for words, case, stage in (
            ("tokens", "text_only", "tokens"),
            ("vision.layer.1", "wide_image", "vision.layer.1"),
        ):
            page.get_by_role("searchbox").fill(words)
            expect(page.get_by_role("status").get_by_role("link")).to_have_text("wide_image (1)")
            page.get_by_role("searchbox").press("Enter")
            assert page.url.endswith(f"#case={case}&stage={stage}")

    np.savez(tmp_path / "a", **{"norm.input": np.ones(1), "norm": np.ones(1)})
    with opened(browser, parity("compare", "a.npz", "a.npz")) as page:
        page.get_by_role("searchbox").fill("Norm")
        page.get_by_role("searchbox").press("Enter")
        assert (listed(page), page.url.rpartition("=")[2]) == (["norm.input", "norm"], "norm")


def test_a_merged_gate_tells_what_became_of_each_run_of_its_baseline(parity, browser, tmp_path):
    def sound(name):
        return FAULTY.replace('"bug"', f'"{name}"').replace('fault = "tied-head"\n', "")

    early = FAULTY.replace("tied-head", "gqa-order")
    (tmp_path / "parity.toml").write_text(sound("gone") + sound("mended").replace("text_only", "absent") + early)
    earlier = parity("gate")
    (tmp_path / "parity.toml").write_text(sound("mended") + FAULTY + known("text.layer.1", "mended-*"))
    for part in (1, 2):
        parity("gate", "--partition", f"{part}/2", "--baseline", earlier.out, "--out", f"parts/{part}")
    merged = parity("report", "parts", "--out", "parts")
    gone = "lacks 1 run of the baseline: gone-llama-golden"
    assert (gone in merged.stdout, gone in (merged.out / "summary.md").read_text()) == (True, True)
    with opened(browser, merged, "index.html") as page:
        expect(page.locator("main")).to_contain_text(gone)
        expect(page.get_by_role("row", name="mended-")).to_contain_text("in the baseline this run was REFUSED")
        expect(page.get_by_role("row", name="bug-")).to_contain_text(
            "logits: it fails, and the baseline did not judge it"
        )
        assert "it fails now" not in page.inner_text("main")
        page.get_by_role("link", name="mended-").click()
        expect(page.locator("h1")).to_contain_text("STALE")
        expect(page.locator("#detail h2")).to_have_text("PASS text.layer.1")


def test_users_text_stays_text_and_steers_no_path(parity, browser, tmp_path):
    for name, value in (("a", 1.0), ("b", np.nan)):
        recorder = package.Recorder()
        recorder.record(HOSTILE, np.full((4, 4), value))
        recorder.save(tmp_path / name)
    compared, prompted = (
        parity("compare", "a", "b", "--out", "deep/er/out"),
        parity("run", *shallow("llama"), "--prompt", HOSTILE),
    )
    assert [path.parent for path in tmp_path.rglob("*.safetensors")] == [compared.out / "tensors/compare"]
    for result in (compared, prompted):
        with opened(browser, result) as page:
            assert (page.locator("img").count(), "</script><img src=x" in page.inner_text("main")) == (0, True)
        ElementTree.parse(result.out / "junit.xml")
        summary = re.sub(r"(?s)(`{3,})text\n.*?\n\1\n", "", (result.out / "summary.md").read_text())
        assert not any(hidden in text for text in (result.stdout, summary) for hidden in ("\x1b", "\u202e", "\n# [a]"))
