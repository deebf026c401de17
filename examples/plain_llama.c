/* A Llama in plain C, one token at a time, that dumps its tensors under names of its own.
 *
 *     cc -O2 -Iinclude examples/plain_llama.c -lm -o plain_llama
 *     mkdir dump && ./plain_llama MODEL_FOLDER dump 504 3575 282 4649 314
 *     parity run --model MODEL_FOLDER --trace dump
 *
 * The folder has a config.json and one model.safetensors, in f32 or bf16. The three calls of dump() are all that
 * parity needs.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#include "parity_dump.h"

static const char *out;
static char *config, *checkpoint;

static void fail(const char *what) {
    fprintf(stderr, "cannot read or write %s\n", what);
    exit(2);
}

static void dump(int step, const char *name, int layer, parity_dtype dtype, size_t count, const void *data) {
    char path[64];
    const size_t shape[] = {1, count};
    int length = step ? sprintf(path, "step.%d.%s", step, name) : sprintf(path, "%s", name);
    if (layer >= 0) sprintf(path + length, "%d", layer);
    if (parity_dump(out, path, dtype, shape, 2, data)) fail(path);
}

static char *read_file(const char *folder, const char *name) {
    char path[4096], *bytes;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "rb");
    long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    if (size < 8 || !(bytes = calloc((size_t)size + 1, 1)) || fseek(file, 0, SEEK_SET) || !fread(bytes, size, 1, file))
        fail(path);
    fclose(file);
    return bytes;
}

static double setting(const char *quoted_key) {
    const char *found = strstr(config, quoted_key);
    if (!found) fail(quoted_key);
    return atof(strchr(found, ':') + 1);
}

typedef struct {
    const unsigned char *bytes;
    size_t element_size;
} Weight;

static Weight weight(const char *pattern, int layer) {
    char name[128];
    uint64_t header_length;
    sprintf(name, pattern, layer);
    const char *entry = strstr(checkpoint + 8, name);
    if (!entry) fail(name);
    memcpy(&header_length, checkpoint, 8);
    size_t start = (size_t)atoll(strchr(strstr(entry, "data_offsets"), '[') + 1);
    size_t element_size = strncmp(strchr(strstr(entry, "dtype") + 6, '"'), "\"BF16", 5) ? 4 : 2;
    return (Weight){(unsigned char *)checkpoint + 8 + header_length + start, element_size};
}

/* A bf16 is the upper half of a float. */
static float at(Weight w, size_t index) {
    float value = 0;
    memcpy((char *)&value + 4 - w.element_size, w.bytes + index * w.element_size, w.element_size);
    return value;
}

static void multiply(float *y, Weight w, const float *x, int rows, int columns) {
    for (int row = 0; row < rows; row++) {
        float sum = 0;
        for (int i = 0; i < columns; i++) sum += at(w, (size_t)row * columns + i) * x[i];
        y[row] = sum;
    }
}

static void normalise(float *y, Weight w, const float *x, int width) {
    float squares = 0;
    for (int i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + (float)setting("\"rms_norm_eps\""));
    for (int i = 0; i < width; i++) y[i] = x[i] * scale * at(w, i);
}

static void rotate(float *x, int heads, int head, int position) {
    double theta = setting("\"rope_theta\"");
    for (int h = 0; h < heads; h++)
        for (int i = 0; i < head / 2; i++) {
            float angle = position * (float)pow(theta, -2.0 * i / head), *a = x + h * head + i, *b = a + head / 2;
            float first = *a * cosf(angle) - *b * sinf(angle);
            *b = *b * cosf(angle) + *a * sinf(angle);
            *a = first;
        }
}

/* One head. `stride` floats lie between one token's key and the next one's. */
static void attend(float *y, const float *query, const float *keys, const float *values, int tokens, int head, int stride) {
    float scores[tokens], highest = -INFINITY, total = 0;
    for (int t = 0; t < tokens; t++) {
        scores[t] = 0;
        for (int i = 0; i < head; i++) scores[t] += query[i] * keys[t * stride + i] / sqrtf(head);
        highest = fmaxf(highest, scores[t]);
    }
    for (int t = 0; t < tokens; t++) total += scores[t] = expf(scores[t] - highest);
    for (int i = 0; i < head; i++) {
        y[i] = 0;
        for (int t = 0; t < tokens; t++) y[i] += scores[t] / total * values[t * stride + i];
    }
}

int main(int count, char **words) {
    if (count < 4) return fputs("usage: plain_llama MODEL_FOLDER DUMP_FOLDER ID...\n", stderr), 2;
    config = read_file(words[1], "config.json"), checkpoint = read_file(words[1], "model.safetensors"), out = words[2];
    const int width = setting("\"hidden_size\""), inner = setting("\"intermediate_size\""), tokens = count - 3;
    const int layers = setting("\"num_hidden_layers\""), vocabulary = setting("\"vocab_size\"");
    const int heads = setting("\"num_attention_heads\""), kv_heads = setting("\"num_key_value_heads\"");
    const int head = width / heads, kv = kv_heads * head;
    const Weight embeddings = weight("model.embed_tokens.weight", 0);
    float x[width], normed[width], query[width], mixed[width], branch[width], gate[inner], up[inner], logits[vocabulary];
    float *cache = calloc((size_t)layers * 2 * tokens * kv, sizeof *cache);
    if (!cache) fail("memory");

    for (int step = 0; step < tokens; step++) {
        int32_t token = atoi(words[3 + step]);
        if (token < 0 || token >= vocabulary) fail(words[3 + step]);
        dump(step, "token", -1, PARITY_I32, 1, &token);
        for (int i = 0; i < width; i++) x[i] = at(embeddings, (size_t)token * width + i);

        for (int l = 0; l < layers; l++) {
            float *keys = cache + (size_t)l * 2 * tokens * kv, *values = keys + tokens * kv;
            normalise(normed, weight("layers.%d.input_layernorm.weight", l), x, width);
            multiply(query, weight("layers.%d.self_attn.q_proj.weight", l), normed, width, width);
            multiply(keys + step * kv, weight("layers.%d.self_attn.k_proj.weight", l), normed, kv, width);
            multiply(values + step * kv, weight("layers.%d.self_attn.v_proj.weight", l), normed, kv, width);
            rotate(query, heads, head, step);
            rotate(keys + step * kv, kv_heads, head, step);
            for (int h = 0; h < heads; h++) {
                int shared = h / (heads / kv_heads) * head;
                attend(mixed + h * head, query + h * head, keys + shared, values + shared, step + 1, head, kv);
            }
            multiply(branch, weight("layers.%d.self_attn.o_proj.weight", l), mixed, width, width);
            for (int i = 0; i < width; i++) x[i] += branch[i];

            normalise(normed, weight("layers.%d.post_attention_layernorm.weight", l), x, width);
            multiply(gate, weight("layers.%d.mlp.gate_proj.weight", l), normed, inner, width);
            multiply(up, weight("layers.%d.mlp.up_proj.weight", l), normed, inner, width);
            for (int i = 0; i < inner; i++) up[i] *= gate[i] / (1 + expf(-gate[i]));
            multiply(branch, weight("layers.%d.mlp.down_proj.weight", l), up, width, inner);
            for (int i = 0; i < width; i++) x[i] += branch[i];
            dump(step, "x", l, PARITY_F32, width, x);
        }
        normalise(normed, weight("model.norm.weight", 0), x, width);
        multiply(logits, strstr(checkpoint + 8, "lm_head") ? weight("lm_head.weight", 0) : embeddings, normed, vocabulary, width);
        dump(step, "scores", -1, PARITY_F32, vocabulary, logits);
    }
    return 0;
}
