// Runs one prompt through llama.cpp, or one batch after another, and writes its layers' outputs. It is
// compiled against the user's own headers, since llama.cpp's structs change between releases.
//
// Arguments are KEY=VALUE. Each record of the output is a line "NAME ROWS WIDTH" and then
// ROWS * WIDTH values of four bytes: ids for "tokens", and otherwise f32.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ggml-backend.h"
#include "llama.h"
#ifdef WITH_MTMD
#include "mtmd-helper.h"
#include "mtmd.h"
#endif

static const int REFUSED = 2;
static const int FAILED = 3;
// The image's own ids are the caller's to fill in.
static const llama_token PICTURE = -1;

static std::map<std::string, std::string> arguments;
static FILE *out;
static bool has_pixels;
// The backends that multiplied matrices.
static std::set<std::string> backends;
// What the decoder has computed, by ggml's names.
static std::set<std::string> operations;

[[noreturn]] static void leave(int code, const char *why) {
    fprintf(stderr, "parity: %s\n", why);
    exit(code);
}

static void record(const std::string &name, int64_t rows, int64_t width, const void *values) {
    fprintf(out, "%s %lld %lld\n", name.c_str(), (long long)rows, (long long)width);
    if (fwrite(values, 4, rows * width, out) != size_t(rows * width)) leave(FAILED, "cannot write the trace");
}

static void record_tensor(const ggml_tensor *tensor) {
    if (tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor) || ggml_nelements(tensor) == 0) return;
    std::vector<float> values(ggml_nelements(tensor));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    record(tensor->name, ggml_nrows(tensor), tensor->ne[0], values.data());
}

// A view of a tensor has its name and a suffix, so the whole name must match.
static bool is_layer(const char *name, const char *prefix) {
    size_t start = strlen(prefix);
    return !strncmp(name, prefix, start) && name[start + strspn(name + start, "0123456789")] == '\0';
}

static void note_backend(const ggml_tensor *node) {
    if (!node->buffer || (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID)) return;
    // A GPU's pinned memory belongs to it, but the CPU computes there.
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(node->buffer));
    if (!device || ggml_backend_buffer_is_host(node->buffer)) {
        backends.insert("CPU");
        return;
    }
    std::string backend = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    backends.insert(backend + " (" + ggml_backend_dev_description(device) + ")");
}

static bool on_node(ggml_tensor *node, bool is_question, void *is_decoder) {
    if (!is_question) {
        record_tensor(node);
        return true;
    }
    note_backend(node);
    if (is_decoder) operations.insert(ggml_op_desc(node));
    // The pixels are a leaf, and only nodes are offered.
    for (const ggml_tensor *source : node->src) {
        if (source && !has_pixels && !strcmp(source->name, "inp_raw")) {
            record_tensor(source);
            has_pixels = true;
        }
    }
    return is_layer(node->name, "l_out-") || is_layer(node->name, "layer_out-") || !strcmp(node->name, "result_norm");
}

static llama_flash_attn_type flash_attention() {
    const std::string &choice = arguments["flash_attention"];
    if (choice == "on") return LLAMA_FLASH_ATTN_TYPE_ENABLED;
    return choice == "off" ? LLAMA_FLASH_ATTN_TYPE_DISABLED : LLAMA_FLASH_ATTN_TYPE_AUTO;
}

class Decoder {
  public:
    llama_context *context;
    llama_pos position = 0;

    Decoder(llama_model *model, size_t tokens, int sequences = 1)
        : vocabulary_size(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
        llama_context_params settings = llama_context_default_params();
        settings.n_ctx = tokens + std::stoi(arguments["new_tokens"]);
        settings.n_threads = settings.n_threads_batch = std::stoi(arguments["threads"]);
        settings.flash_attn_type = flash_attention();
        settings.n_seq_max = sequences;
        // With one cache for all sequences, a batch's rows go through the layers in their order.
        settings.kv_unified |= sequences > 1;
        settings.cb_eval = on_node;
        settings.cb_eval_user_data = this;
        for (int type = 0; type < GGML_TYPE_COUNT; type++) {
            const char *name = ggml_type_name(ggml_type(type));
            if (name && arguments["cache_type"] == name) settings.type_k = settings.type_v = ggml_type(type);
        }
        context = llama_init_from_model(model, settings);
        if (!context) leave(REFUSED, "llama.cpp makes no context with these settings");
    }

    // One step of the trace. The last `outputs` tokens get logits.
    void decode(const std::vector<llama_token> &tokens, size_t outputs) {
        std::vector<llama_pos> positions(tokens.size());
        for (llama_pos &own : positions) own = position++;
        decode(tokens, positions, std::vector<llama_seq_id>(tokens.size()), outputs);
    }

    void decode(const std::vector<llama_token> &tokens, const std::vector<llama_pos> &positions,
                const std::vector<llama_seq_id> &sequences, size_t outputs) {
        record("tokens", 1, tokens.size(), tokens.data());
        for (size_t start = 0; start < tokens.size(); start += llama_n_batch(context)) {
            int count = std::min<size_t>(llama_n_batch(context), tokens.size() - start);
            llama_batch batch = llama_batch_init(count, 0, 1);
            batch.n_tokens = count;
            for (int at = 0; at < count; at++) {
                batch.token[at] = tokens[start + at];
                batch.pos[at] = positions[start + at];
                batch.n_seq_id[at] = 1;
                batch.seq_id[at][0] = sequences[start + at];
                batch.logits[at] = start + at + outputs >= tokens.size();
            }
            if (llama_decode(context, batch)) leave(FAILED, "llama_decode failed");
            for (int at = 0; at < count; at++) {
                if (batch.logits[at]) read_logits(at);
            }
            llama_batch_free(batch);
        }
    }

    void generate() {
        for (int made = 1; made < std::stoi(arguments["new_tokens"]); made++) decode({best}, 1);
    }

  private:
    int vocabulary_size;
    llama_token best = 0;

    void read_logits(int row) {
        const float *logits = llama_get_logits_ith(context, row);
        if (!logits) leave(REFUSED, "this model gives no logits");
        record("logits", 1, vocabulary_size, logits);
        best = std::max_element(logits, logits + vocabulary_size) - logits;
    }
};

static std::string read_prompt(const llama_vocab *vocabulary) {
    std::ifstream file(arguments["prompt"], std::ios::binary);
    std::string prompt{std::istreambuf_iterator<char>(file), {}};
    // As llama.cpp's own chat code does, leave a template's first token to the tokenizer.
    if (llama_vocab_get_add_bos(vocabulary) && llama_vocab_bos(vocabulary) != LLAMA_TOKEN_NULL) {
        std::string first = llama_vocab_get_text(vocabulary, llama_vocab_bos(vocabulary));
        if (prompt.rfind(first, 0) == 0) prompt.erase(0, first.size());
    }
    return prompt;
}

static void run_text(llama_model *model) {
    const llama_vocab *vocabulary = llama_model_get_vocab(model);
    std::string prompt = read_prompt(vocabulary);
    std::vector<llama_token> tokens(-llama_tokenize(vocabulary, prompt.data(), prompt.size(), nullptr, 0, true, true));
    if (tokens.empty()) leave(REFUSED, "the prompt has no tokens");
    llama_tokenize(vocabulary, prompt.data(), prompt.size(), tokens.data(), tokens.size(), true, true);
    Decoder decoder(model, tokens.size());
    decoder.decode(tokens, std::stoi(arguments["outputs"]));
    decoder.generate();
}

static void print_build(FILE *to) {
    for (const std::string &backend : backends) fprintf(to, "backend: %s\n", backend.c_str());
    for (const std::string &operation : operations) fprintf(to, "operation: %s\n", operation.c_str());
    fprintf(to, "%s\n%s\n", ggml_version(), ggml_commit());
}

// Each call on stdin is whether to forget the cache, a count, and that many tokens, each with its position
// and its sequence. Its records end with an empty one, whose width is the most sequences that a call may have.
static void serve(llama_model *model) {
    // A recurrent model's batch is taken apart by sequence, which reorders its rows.
    bool is_reordered = llama_model_is_recurrent(model) || llama_model_is_hybrid(model);
    int most = is_reordered ? 1 : std::stoi(arguments["sequences"]), is_new;
    Decoder decoder(model, std::stoi(arguments["context"]), most);
    for (size_t count, calls = 0; scanf("%d %zu", &is_new, &count) == 2; calls++) {
        std::vector<int32_t> tokens(count), positions(count), sequences(count);
        for (size_t at = 0; at < count; at++) {
            if (scanf("%d %d %d", &tokens[at], &positions[at], &sequences[at]) != 3) leave(FAILED, "a call is cut off");
        }
        // As its server frees a slot: the cells are given up, and their values stay.
        for (int sequence = 0; is_new && sequence < most; sequence++) {
            llama_memory_seq_rm(llama_get_memory(decoder.context), sequence, -1, -1);
        }
        decoder.decode(tokens, positions, sequences, count);
        if (!calls) print_build(stdout);
        fflush(stdout);
        record("end", 0, most, "");
        fflush(out);
    }
}

#ifdef WITH_MTMD
// Later releases give mtmd's helpers more parameters, each of which is off at zero.
template <class Result, class... Parameters, class... Given>
static Result call_with_zeros(Result (*function)(Parameters...), Given... given) {
    if constexpr (sizeof...(Given) == sizeof...(Parameters)) {
        return function(given...);
    } else {
        return call_with_zeros(function, given..., std::tuple_element_t<sizeof...(Given), std::tuple<Parameters...>>{});
    }
}

// They also wrap a picture, and take a text's length.
static const mtmd_bitmap *unwrapped(mtmd_bitmap *picture) { return picture; }
template <class Wrapper> static const mtmd_bitmap *unwrapped(Wrapper wrapper) { return wrapper.bitmap; }
template <class Text> static auto set_length(Text *text, size_t length) -> decltype(void(text->text_len)) {
    text->text_len = length;
}
static void set_length(void *, size_t) {}

static void run_pictures(llama_model *model) {
    mtmd_context_params settings = mtmd_context_params_default();
    settings.n_threads = std::stoi(arguments["threads"]);
    settings.flash_attn_type = flash_attention();
    settings.media_marker = arguments["marker"].c_str();
    settings.warmup = false;
    settings.cb_eval = on_node;
    mtmd_context *tower = mtmd_init_from_file(arguments["projector"].c_str(), model, settings);
    if (!tower) leave(REFUSED, "llama.cpp cannot load the projector");

    std::vector<const mtmd_bitmap *> pictures;
    while (arguments.count("picture" + std::to_string(pictures.size()))) {
        const std::string &path = arguments["picture" + std::to_string(pictures.size())];
        pictures.push_back(unwrapped(call_with_zeros(mtmd_helper_bitmap_init_from_file, tower, path.c_str())));
        if (!pictures.back()) leave(REFUSED, "llama.cpp cannot read a picture");
    }
    std::string prompt = read_prompt(llama_model_get_vocab(model));
    mtmd_input_text text{};
    text.text = prompt.c_str();
    set_length(&text, prompt.size());
    text.add_special = text.parse_special = true;
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    if (mtmd_tokenize(tower, chunks, &text, pictures.data(), pictures.size())) leave(REFUSED, "mtmd refuses the prompt");

    Decoder decoder(model, mtmd_helper_get_n_tokens(chunks));
    for (size_t index = 0; index < mtmd_input_chunks_size(chunks); index++) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, index);
        size_t count = mtmd_input_chunk_get_n_tokens(chunk);
        if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) {
            const llama_token *tokens = mtmd_input_chunk_get_tokens_text(chunk, &count);
            decoder.decode({tokens, tokens + count}, std::stoi(arguments["outputs"]));
            continue;
        }
        record("tokens", 1, count, std::vector<llama_token>(count, PICTURE).data());
        has_pixels = false;
        if (mtmd_encode_chunk(tower, chunk)) leave(FAILED, "mtmd_encode_chunk failed");
        float *features = mtmd_get_output_embd(tower);
        // Deepstack's features follow the last merger's in each row.
        record("features", count, llama_model_n_embd_inp(model), features);
        llama_context *context = decoder.context;
        if (call_with_zeros(mtmd_helper_decode_image_chunk, tower, context, chunk, features, decoder.position, 0,
                            llama_n_batch(context), &decoder.position)) {
            leave(FAILED, "llama_decode failed on a picture");
        }
    }
    decoder.generate();
}
#endif

int main(int count, char **words) {
    for (int at = 1; at < count; at++) {
        const char *equals = strchr(words[at], '=');
        arguments[std::string(words[at], equals - words[at])] = equals + 1;
    }
    out = fopen(arguments["out"].c_str(), "wb");
    if (!out) leave(FAILED, "cannot write the trace");
    // Some builds keep their backends in libraries of their own.
    for (int at = 0; !ggml_backend_reg_count() && arguments.count("backends" + std::to_string(at)); at++) {
        ggml_backend_load_all_from_path(arguments["backends" + std::to_string(at)].c_str());
    }
    if (!ggml_backend_reg_count()) ggml_backend_load_all();
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(arguments["model"].c_str(), llama_model_default_params());
    if (!model) leave(REFUSED, "llama.cpp cannot load the file");
#ifdef WITH_MTMD
    run_pictures(model);
#else
    arguments.count("context") ? serve(model) : run_text(model);
#endif
    print_build(stdout);
    return fclose(out) ? FAILED : 0;
}
